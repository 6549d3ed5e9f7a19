"""Each learner rank saves its own share of a checkpoint, and any layout can load the whole."""

import dataclasses
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from asyncrl.errors import ConfigError
from asyncrl.learner import storage
from asyncrl.learner.adam import AdamShard, create_state, shares_of
from asyncrl.learner.disk import Progress, ignore_progress
from asyncrl.learner.loss_scale import LossScale
from asyncrl.learner.model import Policy
from asyncrl.learner.pieces import ParameterLocation, Piece, places_of
from asyncrl.learner.trained_model import TrainedModel
from asyncrl.learner.trainer import Trainer
from asyncrl.records.checksums import verify


class BackgroundSaver:
    """The saver copies the state to host memory, and writes it from a thread.

    Megatron's own asynchronous writer forks, waits for its children with no deadline, and on a CPU
    writes the live tensors while training changes them.
    """

    def __init__(self, group: dist.ProcessGroup, on_progress: Progress = ignore_progress) -> None:
        self._group = group  # the saver has its own group, because training uses the others
        self._on_progress = on_progress
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None

    def start(self, trainer: Trainer, folder: Path, trains_on: bool = True) -> None:
        """Begin to save. Unless training goes on, what is on the host needs no copy."""
        folder.mkdir(parents=True, exist_ok=True)
        pieces = [
            dataclasses.replace(piece, data=piece.data.to("cpu", copy=trains_on))
            for prefix, model in _models_of(trainer).items()
            for piece in _named(prefix, _pieces_to_save(model))
        ]
        counters: dict[str, Any] = {
            f"{prefix}updates": model.updates for prefix, model in _models_of(trainer).items()
        }
        if trainer.loss_scale:
            counters["loss_scale"] = dataclasses.asdict(trainer.loss_scale)
        self._writing = self._thread.submit(
            storage.write, folder, pieces, counters, self._group, self._on_progress
        )

    def is_done(self, wait: bool = False) -> bool:
        """Say whether every rank's files are written, or raise what any of them ran into."""
        if self._writing is not None and (wait or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()
        return self._writing is None


def verify_on_ranks(checkpoint: Path, group: dist.ProcessGroup) -> None:
    """Check a share of the checkpoint's files on each rank. Damage raises on all of them."""
    problem = None
    try:
        verify(checkpoint, group.rank(), group.size())
    except ConfigError as error:
        problem = str(error)
    problems: list[str | None] = [None] * group.size()
    dist.all_gather_object(problems, problem, group=group)
    if problem := next(filter(None, problems), None):
        raise ConfigError(problem)


def load_checkpoint(trainer: Trainer, folder: Path, version: int) -> None:
    """Restore the weights, the buffers, Adam's state and the counters.

    A fork may have a critic that its checkpoint lacks. That critic keeps its first weights.
    """
    counters = storage.read_counters(folder)
    trainer.version = version
    if trainer.loss_scale:
        trainer.loss_scale = LossScale(**counters["loss_scale"])
    for prefix, model in _models_of(trainer).items():
        if f"{prefix}updates" in counters:
            model.updates = counters[f"{prefix}updates"]
            _load_model(model, folder, prefix)


def load_model_only(policy: Policy, folder: Path) -> None:
    """Restore the weights and the buffers, without an optimizer."""
    storage.read(folder, _whole_weights(places_of(policy)))


def _models_of(trainer: Trainer) -> dict[str, TrainedModel]:
    """Return the models by the prefix of their tensors' and counters' names in a checkpoint."""
    return {"": trainer.actor} | ({"critic.": trainer.critic.model} if trainer.critic else {})


def _named(prefix: str, pieces: Iterable[Piece]) -> list[Piece]:
    return [dataclasses.replace(piece, key=prefix + piece.key) for piece in pieces]


def _load_model(model: TrainedModel, folder: Path, prefix: str) -> None:
    places = places_of(model.module)
    pieces = _whole_weights(places)
    for share in shares_of(model.optimizer, model.module) if model.updates else []:
        create_state(share, model.updates)
        pieces += _optimizer_pieces(share, places[share.parameter])
    storage.read(folder, _named(prefix, pieces))
    if not model.updates:
        model.optimizer.reload_model_params()
    for share in shares_of(model.optimizer, model.module):
        if share.parameter.dtype == torch.float32:  # An offloading optimizer updates a copy of it.
            share.master.data.copy_(share.weights)


def _pieces_to_save(model: TrainedModel) -> Iterator[Piece]:
    """With the distributed optimizer, a rank saves just the weights that it updates."""
    places = places_of(model.module)
    is_distributed = model.optimizer.config.use_distributed_optimizer
    for parameter, place in places.items():
        if place.is_first_copy and not (is_distributed and parameter.requires_grad):
            yield from place.pieces(parameter)
    for share in shares_of(model.optimizer, model.module):
        place = places[share.parameter]
        if not (place.is_first_in_model if is_distributed else place.is_first_copy):
            continue
        if is_distributed:
            yield from place.pieces(share.weights, share.start)
        if model.updates:  # before the first update, Adam has no state
            yield from _optimizer_pieces(share, place)


def _whole_weights(places: dict[Any, ParameterLocation]) -> list[Piece]:
    return [piece for parameter, place in places.items() for piece in place.pieces(parameter)]


def _optimizer_pieces(share: AdamShard, place: ParameterLocation) -> Iterator[Piece]:
    for name, values in share.state.items():
        yield from place.pieces(values, share.start, f"optimizer.state.{name}.")
