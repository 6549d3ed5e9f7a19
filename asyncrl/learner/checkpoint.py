"""The learner's part of a checkpoint, in Megatron's distributed format, which any layout loads."""

import dataclasses
import functools
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.strategies import torch as torch_dist

from asyncrl.learner.loss_scale import LossScale
from asyncrl.learner.model import Policy
from asyncrl.learner.trainer import Trainer


class BackgroundSaver(torch_dist.TorchDistSaveShardedStrategy):
    """Copies the state to host memory, and writes it from a thread.

    Megatron's own asynchronous writer forks, waits for its children with no deadline, and on a CPU
    writes the live tensors while training changes them. The files here are the same as its.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__("torch_dist", 1)
        self._group = group  # its own, because training uses the others meanwhile
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[Any] | None = None
        self._copies = True

    def start(self, trainer: Trainer, folder: Path, trains_on: bool = True) -> None:
        """Unless it trains on, the state stays as it is, and what is on the host needs no copy."""
        self._copies = trains_on
        folder.mkdir(parents=True, exist_ok=True)
        state = _sharded_state(trainer, is_loading=False)
        dist_checkpointing.save(state, str(folder), self, content_metadata=_format())

    def is_done(self, wait: bool = False) -> bool:
        """Whether every rank's files are written. Raises what any of them ran into."""
        if self._writing is not None and (wait or self._writing.done()):
            error, self._writing = self._writing.exception(), None
            if isinstance(error, dcp.CheckpointException):
                error = next(iter(error.failures.values()))[0]
            # torch reports a failed write as its own confusion about the file's position.
            while error is not None and isinstance(error.__context__, OSError):
                error = error.__context__
            if error is not None:
                raise error
        return self._writing is None

    def save(self, sharded_state_dict: Any, checkpoint_dir: Path) -> None:
        """Megatron calls this, once it has checked that the ranks' shards fit together."""
        shards = torch_dist._replace_state_dict_keys_with_sharded_keys(sharded_state_dict, True)[0]
        for pieces in shards.values():
            for piece in pieces:
                if torch.is_tensor(piece.data):
                    piece.data = piece.data.detach().to("cpu", copy=self._copies)
        self._writing = self._thread.submit(
            dcp.save,
            torch_dist.mcore_to_pyt_state_dict(shards, False),
            storage_writer=dcp.FileSystemWriter(checkpoint_dir, per_thread_copy_ahead=0),
            planner=torch_dist.MCoreSavePlanner(
                flatten_state_dict=False, flatten_sharded_tensors=False
            ),
            process_group=self._group,
        )


def load_checkpoint(trainer: Trainer, folder: Path, version: int) -> None:
    common = dist_checkpointing.load_common_state_dict(str(folder))
    trainer.version, trainer.updates = version, common["updates"]
    if trainer.loss_scale:
        trainer.loss_scale = LossScale(**common["loss_scale"])
    if trainer.updates:
        _prepare_adam(trainer)
    state = dist_checkpointing.load(_sharded_state(trainer, is_loading=True), str(folder))
    trainer.policy.load_state_dict(state["model"])
    if trainer.updates:
        trainer.optimizer.load_state_dict(state["optimizer"])
        _set_adam_steps(trainer)
    else:
        trainer.optimizer.reload_model_params()


def load_model_only(policy: Policy, folder: Path) -> None:
    state = {"model": policy.sharded_state_dict(metadata=_metadata())}
    policy.load_state_dict(dist_checkpointing.load(state, str(folder))["model"])


def _format() -> dict[str, Any]:
    return {"distrib_optim_sharding_type": "fully_reshardable"}  # or TP and PP could not change


def _metadata() -> dict[str, Any]:
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return _format() | {"dp_cp_group": group}


def _sharded_state(trainer: Trainer, is_loading: bool) -> dict[str, Any]:
    model = trainer.policy.sharded_state_dict(metadata=_metadata())
    state = {"model": model, "updates": trainer.updates}
    if trainer.loss_scale:
        state["loss_scale"] = dataclasses.asdict(trainer.loss_scale)
    if trainer.updates:  # before that Adam has no state, and Megatron cannot describe that
        state["optimizer"] = trainer.optimizer.sharded_state_dict(
            {"model": model}, is_loading=is_loading, metadata=_metadata()
        )
    return state


# Megatron's distributed optimizer expects Transformer Engine's Adam, which counts steps for each
# group of parameters. torch's counts them for each parameter, and needs the help below.


def _torch_adams(trainer: Trainer) -> list[tuple[Any, torch.optim.AdamW]]:
    pairs = [(wrapper, wrapper.optimizer) for wrapper in trainer.optimizer.chained_optimizers]
    return [pair for pair in pairs if isinstance(pair[1], torch.optim.AdamW)]


def _prepare_adam(trainer: Trainer) -> None:
    """Give the loader state to load into, and the step count that it asks for but never saved."""
    for wrapper, adam in _torch_adams(trainer):
        for parameter in wrapper.get_parameters():
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            adam.state[parameter] = moments | {"step": torch.ones(())}
        if setter := getattr(wrapper, "_set_main_param_and_optimizer_states", None):
            wrapper._set_main_param_and_optimizer_states = functools.partial(_with_step, setter)


def _with_step(setter: Any, parameter: torch.Tensor, tensors: dict[str, torch.Tensor]) -> None:
    setter(parameter, tensors | {"step": torch.ones(())})


def _set_adam_steps(trainer: Trainer) -> None:
    """Loading makes all parameters share one counter, which each of them would then advance."""
    for _, adam in _torch_adams(trainer):
        for state in adam.state.values():
            state["step"] = torch.tensor(float(trainer.updates), device=trainer.device)
