"""`asyncrl replay` chooses the steps, starts the learner's ranks, and waits for them."""

import os
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import msgspec

from asyncrl.config import Config, dump_config
from asyncrl.errors import ConfigError, RunError
from asyncrl.launch.environment import environment_of
from asyncrl.launch.janitor import Janitor
from asyncrl.launch.local import local_resources, visible_gpus
from asyncrl.launch.preflight.resolve import new_name, resolve_algo, resolve_device
from asyncrl.launch.preflight.resume import check_same, is_of_first_release, learner_identity
from asyncrl.launch.preflight.route import for_images, with_route
from asyncrl.learner.check import check_learner
from asyncrl.learner.replay import Replay, run_rank
from asyncrl.models.companions import open_companions
from asyncrl.models.source import ModelSource, fetch_weights, open_source
from asyncrl.models.stacked_adapter import copy_adapter
from asyncrl.records import checkpoints
from asyncrl.records.checksums import verify
from asyncrl.records.folder import RunFolder
from asyncrl.records.links import require_target
from asyncrl.records.samples import image_names_in

OUTPUT = ("settings.yaml", "metrics.jsonl", "model", ".model", "first_adapter", "trace-[0-9]*.json")


def replay(
    folder: RunFolder, config: Config, start: int, stop: int | None, out: Path | None, profile: bool
) -> Path:
    """Train on a run's recorded samples after step `start`, and return the results' folder."""
    is_a_rank = "WORLD_SIZE" in os.environ  # under torchrun, which has started all of them
    if is_a_rank and (out is None or int(os.environ["WORLD_SIZE"]) != config.learner.ranks):
        raise ConfigError(f"Under torchrun, give --out, and start {config.learner.ranks} ranks.")
    out = (out or folder.root / "replays" / new_name()).absolute()
    is_first = not is_a_rank or os.environ["RANK"] == "0"  # the others may find what it has written
    if is_first and (out.is_file() or any(any(out.glob(name)) for name in OUTPUT)):
        raise ConfigError(f"{out} is in use already. Name a new folder.")
    start = start or folder.first_version()
    job, source = _choose_steps(folder, config, start, stop, out, profile)
    if start and not is_a_rank:  # torchrun's ranks share this work among themselves
        verify(checkpoints.path_of(folder, start))
    gpus = visible_gpus() if config.run.device == "cuda" else []
    if config.run.device == "cuda" and not is_a_rank and len(gpus) < config.learner.ranks:
        raise ConfigError(
            f"This layout needs {config.learner.ranks} GPUs, and {len(gpus)} are visible. Make it "
            "smaller, set run.device=cpu, or start the ranks with torchrun."
        )
    out.mkdir(parents=True, exist_ok=True)
    if is_first:
        (out / "settings.yaml").write_text(dump_config(config))
        if config.lora.rank and source.folders.adapter:
            copy_adapter(source.folders, RunFolder(out).first_adapter)
    if is_a_rank:
        run_rank(job, int(os.environ["RANK"]), "env://", is_verified=False)
    else:
        _run_ranks(job, config, gpus)
    return out


def _choose_steps(
    folder: RunFolder, config: Config, start: int, stop: int | None, out: Path, profile: bool
) -> tuple[Replay, ModelSource]:
    given = config.model_copy(deep=True)
    resolve_device(config, has_gpus=bool(visible_gpus()))
    resolve_algo(config)
    for path in [folder.samples, folder.checkpoints] if start else [folder.samples]:
        require_target(path)
    saved = checkpoints.saved_steps(folder)
    if start and start not in saved:
        raise ConfigError(f"--start is 0 or the step of a checkpoint: {saved}, not {start}.")
    files = _files(folder, start, stop)
    source = open_source(config.model, is_of_first_release(folder), config.learner.layers)
    if takes_images := _uses_images(folder, files):
        source = for_images(config, source)
    config = with_route(config, source, given)
    check_learner(config, source.architecture)
    source = fetch_weights(config.model, source)
    for warning in source.warnings if os.environ.get("RANK", "0") == "0" else ():
        print(warning)
    checkpoint = None
    if start:
        check_same(folder, learner_identity(config, source))
        checkpoint = str(checkpoints.path_of(folder, start) / checkpoints.LEARNER)
    job = Replay(
        settings=config.model_dump(mode="json"),
        model=source.architecture,
        weights=source.weights,
        model_files=str(folder.model_files),
        checkpoint=checkpoint,
        start=start,
        files=[str(file) for file in files],
        out=str(out),
        profile=profile,
        images=str(folder.images) if takes_images else None,
        companions=open_companions(config, source),
    )
    return job, source


def _uses_images(folder: RunFolder, files: list[Path]) -> bool:
    """Say whether these samples have images, and raise `ConfigError` if one of those is gone."""
    names = set().union(*map(image_names_in, files))
    if missing := sorted(name for name in names if not (folder.images / name).exists()):
        raise ConfigError(
            f"The samples need the image {folder.images / missing[0]}, which is gone. A resume "
            "of the run writes its images again."
        )
    return bool(names)


def _files(folder: RunFolder, start: int, stop: int | None) -> list[Path]:
    files: list[Path] = []
    while (file := folder.samples_of(start + len(files) + 1)).exists():
        files.append(file)
    if (crashed := folder.crashed_step(start + len(files) + 1)).exists():
        files.append(crashed)
    last = start + len(files)
    if not start < (last if stop is None else stop) <= last:
        raise ConfigError(f"No steps to replay there: {folder.root} has samples to step {last}.")
    return files if stop is None else files[: stop - start]


def _run_ranks(job: Replay, config: Config, gpus: list[str]) -> None:
    rendezvous = Path(job.out) / f".rendezvous-{new_name()}"
    ranks: list[subprocess.Popen[bytes]] = []
    with closing(Janitor()) as janitor:
        for rank in range(config.learner.ranks):
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", Replay.__module__, str(rank), f"file://{rendezvous}"],
                stdin=subprocess.PIPE,
                env=environment_of(
                    config, "learner", local_resources(config, "learner", rank, gpus)
                ),
                start_new_session=True,
            )
            janitor.watch(process.pid)
            ranks.append(process)
        for process in ranks:
            assert process.stdin is not None
            with process.stdin:
                process.stdin.write(msgspec.json.encode(job))
        codes = [process.poll() for process in ranks]
        while None in codes and not any(codes):
            time.sleep(0.1)
            codes = [process.poll() for process in ranks]
    rendezvous.unlink(missing_ok=True)
    for rank, code in enumerate(codes):
        if code:
            raise RunError(f"learner-{rank} ended with code {code}. Its output is above.")
