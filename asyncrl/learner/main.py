"""Each of the learner's entry points gets Megatron ready before it imports what needs it."""

import tempfile
from pathlib import Path

import torch.distributed as dist

from asyncrl.config import Config
from asyncrl.config.schema import LearnerSettings
from asyncrl.learner.rendezvous import open_store
from asyncrl.learner.setup import collective_timeout, form_layout, join_ranks, prepare_megatron
from asyncrl.models.architecture import Architecture
from asyncrl.records.folder import RunFolder
from asyncrl.role import Role


def main(role: Role) -> None:
    """Run one rank of the learner, and record its open step if it fails."""
    prepare_megatron(role.config.run.device)
    from asyncrl.learner.loop import Learner

    role.heartbeat.doing = "waiting for the other learner ranks to join"
    join_ranks(role.config, role.spec.index, open_store(role, collective_timeout(role.config)))
    form_layout(role.config)
    learner = Learner(role)
    try:
        learner.serve()
    except Exception:
        learner.record_open_step()
        raise


def export_checkpoint(
    config: Config, model: Architecture, checkpoint: Path, run: RunFolder, target: Path
) -> None:
    """Write a checkpoint's weights as a Hugging Face folder, in this process and on the CPU."""
    config = config.model_copy(deep=True)
    config.run.device = "cpu"
    config.learner = LearnerSettings(dtype=config.learner.dtype, share_prefixes=False)
    prepare_megatron("cpu")
    from asyncrl.learner.checkpoint import load_model_only
    from asyncrl.learner.options import megatron_options
    from asyncrl.learner.policies import build_policy
    from asyncrl.learner.publish import buckets, write_adapter, write_model

    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}-") as scratch:
        join_ranks(config, 0, f"file://{scratch}/rendezvous")
        form_layout(config)
        policy = build_policy(megatron_options(config, model).transformer, model, config)
        load_model_only(policy, checkpoint)
        write_adapter(policy, config, Path(scratch) / "model" / "adapter", first=run.first_adapter)
        files = buckets(policy, config.learner.dtype)
        write_model(files, config.learner.dtype, run.model_files, Path(scratch) / "model", target)
        dist.destroy_process_group()
