"""This module writes a config's sbatch script, in which only `slurm.setup` is the user's code."""

import math
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asyncrl.config import Config
from asyncrl.config.load import as_overrides
from asyncrl.errors import ConfigError
from asyncrl.launch.placement import USUAL_GPUS_PER_NODE, fewest_nodes
from asyncrl.records.folder import RunFolder

REQUEUE = 75  # the exit code with which the driver asks for another allocation
USED_IN_THE_JOB = ("slurm.max_requeues=", "slurm.lead_s=", "slurm.spare_nodes=")
# A job asks for this multiple of the estimate, since Slurm kills one that exceeds its request.
MEMORY_MARGIN = 1.25

TEMPLATE = """\
#!/bin/bash
{directives}
{setup}
run={run}
settings=(
{settings}
)
step=(srun --overlap --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK")
asyncrl=({asyncrl})
export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1

# Ray's token and address. When this folder goes, Ray ends on every node.
rm -rf "$run/.ray-$SLURM_JOB_ID"-*  # from before a requeue, if Slurm killed this script
mkdir -p "$run" && meeting=$(mktemp -d "$run/.ray-$SLURM_JOB_ID-XXXXXX") || exit 1
trap 'rm -rf "$meeting"' EXIT
trap 'scancel --signal=USR1 "$SLURM_JOB_ID"' USR1 TERM  # to the steps: the driver saves and exits
{before_ray}
"${{step[@]}}" "${{asyncrl[@]}}" slurm-task ray "$meeting" "${{settings[@]}}" &
ray=$!
"${{step[@]}}" --nodes=1 --ntasks=1 --relative=0 \\
    "${{asyncrl[@]}}" slurm-task {task} "$meeting" "${{settings[@]}}" &
driver=$!
while kill -0 $driver 2>/dev/null; do wait $driver; done  # a trap cuts a wait short
wait $driver
code=$?

rm -rf "$meeting"
timeout 60 tail --pid=$ray --sleep-interval=0.2 --follow /dev/null
if [ $code = {requeue} ]; then  # stopped by a signal. Go on, unless that came from scancel.
    for _ in 1 2 3 4 5; do
        state=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) || {{ sleep 5; continue; }}
        [ "$state" = RUNNING ] || break
        scontrol requeue "$SLURM_JOB_ID" && exit 0
    done
fi
exit $code
"""

# The nodes answer through srun, since one that cannot see the run's folder can leave no note there.
EXAMINE_NODES = """
exec 9>"$meeting/lock" && flock --nonblock 9  # every node must find it locked
"${step[@]}" "${asyncrl[@]}" slurm-task examine "$meeting" "${settings[@]}" >"$meeting/findings"
"""


def job_name(run_dir: Path) -> str:
    return "asyncrl-" + re.sub(r"[^\w.-]", "_", run_dir.name, flags=re.ASCII)


def sbatch_script(config: Config, task: str = "train", memory: str | None = None) -> str:
    """Return the script of a job that runs `task`.

    `config` has absolute paths, and still says `auto` where only a compute node can decide.
    `memory` is the value of --mem, one of `memory_requests`. None leaves that option out.
    """
    assert config.run.dir is not None
    settings = [
        shlex.quote(override)
        for override in as_overrides(config)
        if not override.startswith(("run.dir=", "slurm.")) or override.startswith(USED_IN_THE_JOB)
    ]
    return TEMPLATE.format(
        directives="\n".join(f"#SBATCH {line}" for line in _directives(config, memory)),
        setup="".join(f"\n{line}" for line in config.slurm.setup) + "\n" * bool(config.slurm.setup),
        run=shlex.quote(config.run.dir),
        settings="\n".join(f"    {setting}" for setting in ['run.dir="$run"', *settings]),
        asyncrl=shlex.join(_command(config)),
        before_ray=EXAMINE_NODES if task == "doctor" else "",
        task=config.mode.value if task == "train" else task,
        requeue=REQUEUE,
    )


def allocation_of(config: Config) -> tuple[int, int]:
    """Return how many nodes the job asks for, and how many devices on each."""
    nodes = fewest_nodes(config)
    devices = max(sum(allocation.devices for allocation in node) for node in nodes)
    if config.slurm.spare_nodes:
        devices = config.cluster.gpus_per_node or USUAL_GPUS_PER_NODE
    return len(nodes) + config.slurm.spare_nodes, devices


def memory_requests(config: Config, host_memory: int | None) -> list[str | None]:
    """List the values of --mem to try: the estimate, then all of a node's, then no request.

    `host_memory` is an upper estimate for one node, in bytes, so a node with less may still do.
    Some sites never tell Slurm their nodes' memory, and some allow no request for memory.
    """
    if any(re.search(r"--mem(-per-.pu)?\b(?!-)", line) for line in config.slurm.sbatch):
        return [None]  # the user's own request stands, and Slurm takes only one kind
    estimate = [f"{math.ceil(MEMORY_MARGIN * host_memory / 2**30)}G"] if host_memory else []
    return [*estimate, "0", None]


def _directives(config: Config, memory: str | None) -> list[str]:
    slurm, run_dir = config.slurm, Path(str(config.run.dir))
    nodes, devices = allocation_of(config)
    # Slurm does not make a log's folder, and a job whose log cannot be opened dies in silence.
    log_folder = f"{run_dir}/".replace("%", "%%") if run_dir.is_dir() else ""
    options = {
        "job-name": job_name(run_dir),
        "partition": slurm.partition,
        "account": slurm.account,
        "time": slurm.time,
        "nodes": nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": None if config.run.device == "cpu" else devices,
        "cpus-per-task": devices * slurm.cpus_per_gpu,
        "mem": memory,
        "signal": f"B:USR1@{slurm.lead_s}",
        "output": f"{log_folder}slurm-%j.log",
        "open-mode": "append",
    }
    if slurm.lead_s >= seconds_of(slurm.time) > 0:
        raise ConfigError(f"slurm.lead_s={slurm.lead_s} leaves no time of slurm.time={slurm.time}.")
    lines = [_directive(f"--{name}={value}") for name, value in options.items() if value]
    return [*lines, "--requeue", *map(_directive, slurm.sbatch)]


def _directive(option: str) -> str:
    parts = re.fullmatch(r"(--?[A-Za-z][\w-]*)(?:([= ])(.*))?", option.removeprefix("#SBATCH "))
    if parts is None or not option.isprintable() or "\\" in option:
        raise ConfigError(
            f"{option!r} cannot be an #SBATCH line. That takes one option, such as --mem=0, "
            "without a line break or a backslash."
        )
    name, separator, value = parts.groups()
    return name if value is None else f"{name}{separator}{shlex.quote(value)}"


def seconds_of(time: str) -> int:
    """Convert a Slurm time to seconds. Its forms are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    days, _, clock = time.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = [3600, 60, 1] if days or len(parts) == 3 else [60, 1]
    return int(days or 0) * 86400 + sum(n * unit for n, unit in zip(parts, units, strict=False))


def _command(config: Config) -> list[str]:
    slurm = config.slurm
    if slurm.image is None:
        return [sys.executable, "-P", "-m", "asyncrl"]
    mounts = ",".join(_mounts(config))
    if slurm.container == "pyxis":  # options of srun, which stands just before these
        return [f"--container-image={slurm.image}", f"--container-mounts={mounts}", "asyncrl"]
    gpus = [] if config.run.device == "cpu" else ["--nv"]
    return ["apptainer", "exec", *gpus, "--bind", mounts, slurm.image, "asyncrl"]


def _mounts(config: Config) -> list[str]:
    run = RunFolder(str(config.run.dir))
    folders = {run.root, *(path.resolve() for path in run.linkable() if path.is_symlink())}
    for text in texts_that_may_be_paths(config):
        path = Path(re.sub(r"(?<=\.py):\w+$|@\w+$", "", text))
        if text.startswith("/") and len(text) < 1024 and path.exists():
            # A Hugging Face snapshot is a folder of links to files elsewhere.
            files = [path] if path.is_file() else [path / "file", *path.iterdir()]
            folders |= {at.parent for file in files for at in (file, file.resolve())}
    outermost = [str(folder) for folder in sorted(folders) if not folders & set(folder.parents)]
    if awkward := [folder for folder in outermost if set(folder) & {",", ":"}]:
        raise ConfigError(f"A container cannot mount {awkward[0]}: it has a comma or a colon.")
    given = [mount if ":" in mount else f"{mount}:{mount}" for mount in config.slurm.mounts]
    return [f"{folder}:{folder}" for folder in outermost] + given


def texts_that_may_be_paths(config: Config) -> Iterator[str]:
    """Yield every text in the sections that name the user's files."""
    return _texts(config.model_dump(include={"model", "data", "reward", "env", "filter", "algo"}))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
