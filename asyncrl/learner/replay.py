"""Each rank of `asyncrl replay` runs this program, which trains on a run's recorded samples."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec import Struct

from asyncrl.algo.streams.routes import STREAM as ROUTES
from asyncrl.config import load_config
from asyncrl.config.schedule import is_published
from asyncrl.errors import ConfigError
from asyncrl.learner.setup import form_layout, join_ranks, patient_group, prepare_megatron
from asyncrl.models.architecture import Architecture
from asyncrl.models.folder import StoredWeights
from asyncrl.models.images import ImageReader
from asyncrl.records.files import append_rows
from asyncrl.records.folder import RunFolder
from asyncrl.records.metrics.step import batch_metrics, supervised_metrics
from asyncrl.records.samples import read_groups


class Replay(Struct, frozen=True):
    """This record tells each rank which steps to train again, and where the results go."""

    settings: dict[str, Any]
    model: Architecture
    weights: StoredWeights
    model_files: str
    checkpoint: str | None
    start: int
    files: list[str]  # one for each step after `start`
    out: str
    profile: bool
    images: str | None = None  # This folder holds the prompts' images, if they have any.
    companions: dict[str, StoredWeights] = {}


def run_rank(replay: Replay, rank: int, rendezvous: str, is_verified: bool) -> None:
    """Train on each of the files as one step, and write the metrics and the final model."""
    config, out = load_config(replay.settings).freeze(), Path(replay.out)
    prepare_megatron(config.run.device)
    from asyncrl.learner import publish
    from asyncrl.learner.checkpoint import load_checkpoint, verify_on_ranks
    from asyncrl.learner.trainer import Trainer

    join_ranks(config, rank, rendezvous)
    form_layout(config)
    group = patient_group()
    if replay.checkpoint is not None and not is_verified:
        verify_on_ranks(Path(replay.checkpoint).parent, group)
    images = ImageReader(Path(replay.model_files), Path(replay.images)) if replay.images else None
    trainer = Trainer(
        config, replay.model, replay.weights, images=images, companions=replay.companions
    )
    for warning in trainer.warnings if rank == 0 else []:
        print(warning)
    if replay.checkpoint is not None:
        load_checkpoint(trainer, Path(replay.checkpoint), replay.start)
    with torch.profiler.profile() if replay.profile else contextlib.nullcontext() as profiler:
        for file in replay.files:
            if trainer.version == replay.start or is_published(
                config, trainer.live, trainer.version
            ):
                trainer.mark_published()
            groups = read_groups(Path(file))
            has_routes = any(ROUTES.name in x.streams for g in groups for x in g.trajectories)
            if rank == 0 and config.learner.replay_routing and not has_routes:
                print(f"{file} has no routes (see log.routes), so the learner chooses experts.")
            trainer.accumulate(groups)
            result = trainer.close_step()
            if rank == 0:
                row: dict[str, Any] = {"step": trainer.version, "skipped": result.skipped}
                row |= batch_metrics(trainer.version, groups) | result.metrics
                if groups[0].trajectories[0].reward is None:  # The run was supervised.
                    row = supervised_metrics(row, groups)
                append_rows(out / "metrics.jsonl", [row])
                print(f"step {row['step']} | loss {row['loss']} | grad_norm {row['grad_norm']}")
    if profiler is not None:
        profiler.export_chrome_trace(str(out / f"trace-{rank}.json"))
    dtype, draft = config.learner.dtype, out / ".model"
    first = RunFolder(out).first_adapter
    publish.write_adapter(trainer.policy, config, draft / "adapter", group, first=first)
    files = publish.buckets(trainer.policy, dtype)
    publish.write_model(files, dtype, Path(replay.model_files), draft, out / "model", group)


if __name__ == "__main__":
    job = msgspec.json.decode(sys.stdin.buffer.read(), type=Replay)
    try:
        # `asyncrl replay` has verified the checkpoint.
        run_rank(job, int(sys.argv[1]), sys.argv[2], is_verified=True)
    except ConfigError as error:  # every rank raises the same error
        if sys.argv[1] == "0":
            print(error, file=sys.stderr, flush=True)
        torch.distributed.barrier()
        os._exit(2)
    os._exit(0)  # a normal exit can wait on the collectives' threads
