"""`asyncrl fork` makes a new run's folder, whose only checkpoint is one of another run's."""

import os
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncrl.config import Config, dump_config, load_config
from asyncrl.config.live import LiveSettings
from asyncrl.config.load import as_overrides, load_for
from asyncrl.errors import ConfigError, RunError
from asyncrl.launch.preflight import CheckedRun, preflight
from asyncrl.launch.preflight.resolve import new_name, resolve_names
from asyncrl.launch.preflight.resume import first_change, stored_identity
from asyncrl.queue.fork_cursor import cursor_for_fork, has_same_order
from asyncrl.queue.resume import read_state
from asyncrl.queue.scheduler import SchedulerState
from asyncrl.queue.state import QueueState, pack_state, write_state
from asyncrl.records import checkpoints
from asyncrl.records.checksums import verify
from asyncrl.records.files import sync
from asyncrl.records.folder import RunFolder
from asyncrl.records.samples import image_names_in

# The keys of an identity that start like this give the learner's checkpoint its meaning.
OF_THE_CHECKPOINT = ("model.", "learner.", "lora.")


@dataclass(frozen=True)
class Fork:
    """This record says what the user is to be told about a new fork."""

    command: str  # This command trains the fork.
    step: int
    last_step: int
    continues_data: bool
    warnings: list[str]


def fork(parent: RunFolder, new: RunFolder, step: int | None, overrides: list[str]) -> Fork:
    """Check the fork's settings, and then make its folder, which appears whole or not at all."""
    if os.path.lexists(new.root):
        raise ConfigError(f"{new.root} exists already. Name a new folder.")
    config = _settings(parent, new, overrides)
    _choose_step(parent, step, config)
    checked = preflight(config, purpose="check", parent=parent)
    earlier, identity = stored_identity(parent), _identity(parent, checked)
    step = _choose_step(parent, step, config)  # A live parent may have saved another by now.

    draft = RunFolder(new.root.with_name(f".{new.root.name}.draft-{new_name()}"))
    try:
        state = _take_checkpoint(parent, draft, step)
        first_state = QueueState(
            SchedulerState(step=step + 1, first_step=step + 1),
            live=LiveSettings.of(config),
            cursor=cursor_for_fork(state, earlier, identity, [x.rows for x in checked.train]),
        )
        with (checkpoints.path_of(draft, step) / checkpoints.QUEUE).open("wb") as file:
            write_state(file, pack_state(first_state), lambda: None)
        for name in (parent.model_files.name, parent.first_adapter.name):  # An export reads these.
            if (parent.root / name).exists():
                _copy_folder(parent.root / name, draft.root / name)
        _take_datasets(config, parent, draft, new)
        draft.config.write_bytes(dump_config(config).encode())
        origin = {"run": str(parent.root.resolve()), "step": step, "time": time.time()}
        draft.marker.write_bytes(new.marker_content(identity, origin))
        for path in [*draft.root.rglob("*"), draft.root]:
            sync(path)
        draft.root.rename(new.root)
        sync(new.root.parent)
    except OSError as error:
        raise RunError(f"Cannot make {new.root}: {error}") from None
    finally:
        shutil.rmtree(draft.root, ignore_errors=True)
    warnings = checked.warnings + _warnings(config, parent, step)
    return Fork(
        config.mode.value, step, config.run.steps, has_same_order(earlier, identity), warnings
    )


def _settings(parent: RunFolder, new: RunFolder, overrides: list[str]) -> Config:
    earlier = load_config(parent.config)
    settings = earlier.model_dump()
    settings["run"]["dir"] = str(new.root)
    if settings["data"]["eval"] is None:
        # The parent has recorded 0 here, with which a new evaluation set would never be used.
        del settings["eval"]["every_steps"]
    config = resolve_names(load_for(earlier.mode, settings, overrides))
    if config.run.dir != str(new.root):
        raise ConfigError("run.dir cannot be set: the fork's folder is the argument NEW.")
    return config


def _choose_step(parent: RunFolder, wanted: int | None, config: Config) -> int:
    step = checkpoints.latest_step(parent) if wanted is None else wanted
    if step is None:
        raise ConfigError(f"{parent.root} has no checkpoint to fork from.")
    if step not in (saved := checkpoints.saved_steps(parent)):
        has = ", ".join(map(str, saved)) or "none"
        raise ConfigError(f"{parent.root} has no checkpoint of step {step}. It has: {has}.")
    if config.run.steps < step:
        raise ConfigError(
            f"run.steps={config.run.steps} is too low: a fork counts its steps on from its "
            f"checkpoint, so its first step is {step + 1}."
        )
    return step


def _identity(parent: RunFolder, checked: CheckedRun) -> dict[str, Any]:
    """Return the fork's identity, or raise if the checkpoint does not suit the fork's settings."""

    def of_the_checkpoint(identity: dict[str, Any]) -> dict[str, Any]:
        return {key: x for key, x in identity.items() if key.startswith(OF_THE_CHECKPOINT)}

    config, earlier = checked.config, stored_identity(parent)
    if change := first_change(parent, of_the_checkpoint(checked.identity)):
        raise ConfigError(
            f"Cannot fork {parent.root}: {change}, and the checkpoint depends on that. To change "
            "it, export the checkpoint, and start a new run with the export as its model.path."
        )
    is_frozen = config.learner.freeze_vision or config.lora.rank
    has_new_rows = earlier.get("data.rows") != checked.identity["data.rows"]
    needs_tower = checked.model.trains_on_images and not is_frozen and has_new_rows
    if needs_tower and not any(map(image_names_in, parent.sample_files())):
        raise ConfigError(
            f"Cannot fork {parent.root}: data.train has images, and the run's samples have none, "
            "so its optimizer has no state for the vision tower. Export the checkpoint, and start "
            "a new run with the export as its model.path."
        )
    # If the model's weights are not on this machine, the fork's start compares them.
    return of_the_checkpoint(earlier) | checked.identity


def _take_checkpoint(parent: RunFolder, draft: RunFolder, step: int) -> QueueState:
    """Give the draft the learner's files, and return the state of the parent's queue."""
    original, own = checkpoints.path_of(parent, step), checkpoints.path_of(draft, step)
    (own / checkpoints.LEARNER).mkdir(parents=True)
    try:
        state = read_state(parent, step)
        for file in (original / checkpoints.LEARNER).iterdir():
            if re.fullmatch(checkpoints.OUR_FILES, str(file.relative_to(original))):
                _link_or_copy(file, own / checkpoints.LEARNER / file.name)
        verify(own)
    except (OSError, ConfigError):
        if step not in checkpoints.saved_steps(parent):
            raise RunError(
                f"The run in {parent.root} deleted its checkpoint of step {step} while it was "
                "being forked. Fork a newer one."
            ) from None
        verify(original)  # If the damage is the parent's, the message must name its files.
        raise
    return state


def _take_datasets(config: Config, parent: RunFolder, draft: RunFolder, new: RunFolder) -> None:
    """Bring along the data that was downloaded for the parent's Slurm job, and point at it."""
    for sources in (config.data.train, config.data.eval):
        for source in sources if isinstance(sources, list) else []:
            path = Path(source.path)
            if path.is_dir() and path.parent.resolve() == parent.datasets.resolve():
                if not (draft.datasets / path.name).exists():
                    shutil.copytree(path, draft.datasets / path.name, copy_function=_link_or_copy)
                source.name, source.path = source.label, str(new.datasets / path.name)


def _copy_folder(source: Path, target: Path) -> None:
    """Copy the files without their permissions, since a parent may have been made read-only."""
    target.mkdir()
    for path in source.iterdir():
        if not path.name.startswith("."):  # That is a draft, or the note of a link's owner.
            (_copy_folder if path.is_dir() else shutil.copyfile)(path, target / path.name)


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    """Two runs can share these files, because a run only ever replaces or deletes them."""
    try:
        os.link(os.path.realpath(source), target)
    except OSError:  # The file is on another disk, or belongs to another user.
        shutil.copyfile(source, target)


def _warnings(config: Config, parent: RunFolder, step: int) -> list[str]:
    roots = {f"{os.path.normpath(parent.root)}/", f"{parent.root.resolve()}/"}
    settings = (override.partition("=") for override in as_overrides(config))
    warnings = [
        f"{key} names something inside {parent.root}, which the fork still needs."
        for key, _, value in settings
        if key != "run.dir" and any(root in value for root in roots)
    ]
    if config.run.steps == step:
        warnings.append(
            f"run.steps is {step}, which the checkpoint has reached. Raise it to train."
        )
    reached = checkpoints.target_version(parent, config)
    if reached is not None and reached <= step:
        warnings.append(
            f"The parent reached eval.target at step {reached}, so the fork may end at its first "
            "evaluation. Raise or unset eval.target to train on."
        )
    return warnings
