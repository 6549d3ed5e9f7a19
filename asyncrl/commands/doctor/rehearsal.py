"""The rehearsal is a short real run: it samples, trains, publishes, saves, resumes and exports."""

import itertools
import subprocess
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from asyncrl.commands.doctor.findings import Finding, attempt
from asyncrl.config import Config
from asyncrl.errors import ConfigError, RunError
from asyncrl.launch.preflight import preflight
from asyncrl.models.fast_paths import WARNING
from asyncrl.models.folder import weight_files
from asyncrl.records import checkpoints
from asyncrl.records.files import read_rows
from asyncrl.records.folder import RunFolder
from asyncrl.records.metrics.display import Display
from asyncrl.run import run_roles

STEPS = 2  # the rehearsal makes this many steps, resumes, and makes one more
EXPORT_S = 900


def rehearse(config: Config, log: Path, caveat: str = "") -> Iterator[Finding]:
    """Run the miniature model's config, and yield a finding for each stage of that run.

    The finding about training ends with the `caveat`.
    """
    folder = RunFolder(str(config.run.dir))
    try:
        _train(config, STEPS, log)
    except (ConfigError, RunError) as error:
        first = "sample" if str(error).startswith("rollout") else "train"
        stage = [first, "publish", "save"][len(read_rows(folder.metrics))]
        yield Finding(stage, False, str(error))
        return
    rows = read_rows(folder.metrics)
    if config.run.device == "cuda":
        yield attempt("fast paths", lambda: _judge_fast_paths(log))
    engines = f"{config.rollout.replicas} x {config.rollout.engine}"
    responses = STEPS * config.batch.prompts * config.sampled_per_prompt
    yield Finding("sample", True, f"The replicas ({engines}) sampled {responses} responses.")
    yield attempt("train", lambda: f"{_judge_steps(config, rows)} {caveat}".strip())
    yield attempt("publish", lambda: _judge_gap(config, rows[-1]))
    yield attempt("save", lambda: _judge_save(folder))
    yield (resumed := attempt("resume", lambda: _resume(config, folder, log)))
    if resumed.ok:
        yield attempt("export", lambda: _export(folder))


def _train(config: Config, steps: int, log: Path) -> None:
    config.run.steps = steps
    with log.open("a") as file, redirect_stdout(file):
        if not run_roles(preflight(config), Display(steps, "reward")):
            raise KeyboardInterrupt


def _judge_fast_paths(log: Path) -> str:
    said = [line for line in log.read_text().splitlines() if line.startswith(WARNING)]
    if said:
        problems = [f"The fast path {line.removeprefix(WARNING)}" for line in dict.fromkeys(said)]
        remedy = "The roles' logs have more. To do without one, name it in run.disable_fast_paths."
        raise RunError("\n".join([*problems, remedy]))
    return "Each fast path agrees with its plain one."


def _judge_steps(config: Config, rows: list[dict[str, Any]]) -> str:
    gradients = {"grad_norm": "gradient", "critic/grad_norm": "critic's gradient"}
    for row, (key, name) in itertools.product(rows, gradients.items()):
        if key in row and not row[key]:
            problem = "zero" if row[key] == 0 else "not finite"
            raise RunError(
                f"The {name} of step {row['step']} is {problem}. Try learner.kernels=torch, and "
                "check the algo settings."
            )
    learner = config.learner
    layout = f"TP{learner.tensor_parallel} x PP{learner.pipeline_parallel}"
    layout += f" x DP{learner.data_parallel}, {learner.kernels} layers"
    return f"The learner ({layout}) made {len(rows)} steps."


def _judge_gap(config: Config, row: dict[str, Any]) -> str:
    gap = row["mismatch/abs_logprob_gap"]
    if gap is None or gap > config.weights.alarm_gap:
        raise RunError(
            f"After an update, the sampler and the learner differ by {gap} nats a token, which is "
            "more than weights.alarm_gap. Check rollout.sglang_args, weights.dtype and "
            "rollout.dtype."
        )
    return f"After an update, the sampler and the learner agree to {gap:.2g} nats a token."


def _judge_save(folder: RunFolder) -> str:
    if checkpoints.latest_step(folder) != STEPS:
        raise RunError(f"The run ended without a checkpoint. Its logs are in {folder.logs}")
    return f"The run saved step {STEPS}."


def _resume(config: Config, folder: RunFolder, log: Path) -> str:
    before = read_rows(folder.metrics)
    _train(config, STEPS + 1, log)
    *kept, new = read_rows(folder.metrics)
    if kept != before:
        raise RunError(f"The run started over, and did not resume. Its log is {log}")
    _judge_steps(config, [new])
    _judge_gap(config, new)
    return f"A new start went on from step {STEPS}."


def _export(folder: RunFolder) -> str:
    target = folder.root / "export"
    command = [sys.executable, "-P", "-m", "asyncrl", "export", str(folder.root), str(target)]
    try:
        subprocess.run(command, capture_output=True, text=True, check=True, timeout=EXPORT_S)
    except subprocess.SubprocessError as error:
        reason = str(getattr(error, "stderr", None) or error).strip().rpartition("\n")[2]
        raise RunError(f"asyncrl export {folder.root} failed: {reason}") from None
    exported, trained = _weights_in(target), _weights_in(folder.model)
    for name, tensor in trained.items():
        # Merging an adapter on a CPU may round otherwise than on a GPU.
        if name not in exported or not torch.allclose(exported[name], tensor, rtol=0.01, atol=1e-6):
            raise RunError(f"The export's {name} is not the trained one. Compare {target}")
    return f"The checkpoint's export has the {len(trained)} tensors that were trained."


def _weights_in(folder: Path) -> dict[str, torch.Tensor]:
    return {name: x for file in weight_files(folder) for name, x in load_file(file).items()}
