"""A whole run: check, lay out the folder, start the roles, supervise, finish."""

import os
import secrets
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from asyncrl.config import Config, dump_config
from asyncrl.errors import RunError
from asyncrl.launch.driver import PROGRAMS, Driver, Program
from asyncrl.launch.janitor import Janitor
from asyncrl.launch.launcher import Launcher
from asyncrl.launch.local import LocalLauncher
from asyncrl.launch.preflight import CheckedRun, preflight
from asyncrl.launch.preflight.describe import describe
from asyncrl.launch.ray.connect import connected
from asyncrl.launch.signals import stop_on_signals
from asyncrl.launch.slurm.job import read_job
from asyncrl.models.folder import FOR_EXPORT
from asyncrl.models.parity_files import write_case
from asyncrl.models.source import save_model_files
from asyncrl.models.stacked_adapter import COPIED_FILES, copy_adapter
from asyncrl.queue.resume import take_up_records
from asyncrl.records import checkpoints
from asyncrl.records.files import delete_ours, read_rows, replace_folder, sync, write_atomically
from asyncrl.records.folder import RunFolder
from asyncrl.records.loggers import Logger, logger_names
from asyncrl.records.metrics.display import Display
from asyncrl.tasks.data.table import save_table
from asyncrl.tasks.user_code import save_sources

# Not every model has these, and those of another model would be taken for its own.
OPTIONAL_MODEL_FILES = (
    r"generation_config\.json|chat_template\.jinja|additional_chat_templates/.*\.jinja"
    rf"|(video_)?(pre)?processor_config\.json|{FOR_EXPORT}/.*"
)


def run(config: Config) -> Path:
    """Train or resume in the config's mode, and return the run's folder."""
    checked = preflight(config)
    folder = checked.folder
    if (version := checkpoints.target_version(folder, config)) is not None and folder.has_model():
        print(f"Step {version} reached eval.target already. Raise or unset that to train on.")
        return folder.root
    with open_display(checked) as display:
        finished = run_roles(checked, display)
    if not finished:
        display.say(how_to_resume(folder, config))
        return folder.root
    display.summarize(read_rows(folder.evals))
    if (version := checkpoints.target_version(folder, config)) is not None:
        display.say(f"Step {version} reached eval.target={checked.config.eval.target:g}.")
    display.say(f"The trained model is in {folder.model}")
    return folder.root


def evaluate(config: Config) -> Path:
    """Evaluate `model.path` once, with no learner, and return the folder of the results."""
    checked = preflight(config, purpose="eval")
    with open_display(checked) as display:
        if not run_roles(checked, display):
            raise RunError("Stopped before the evaluation was complete.")
    return checked.folder.root


def run_roles(
    checked: CheckedRun, display: Display, programs: Mapping[str, Program] = PROGRAMS
) -> bool:
    """Return True if the run finished, and False if it was stopped."""
    config, folder = checked.config, checked.folder
    with (
        folder.lock() as lock,
        stop_on_signals() as stop_signal,
        closing(Janitor(lock)) as janitor,  # the folder stays locked until nothing can write to it
        ExitStack() as loggers,
    ):
        display.say("\n".join(describe(checked)))
        folder.check_usable()  # checked again, since another run may have started meanwhile
        janitor.watch(str(folder.live))
        janitor.watch(str(folder.checkpoint_drafts))
        try:
            if checked.resume_step is None and checkpoints.latest_step(folder) == 0:
                # Checkpoint 0 has no training, and was for other prompts.
                checkpoints.delete(folder, 0)
            for note in take_up_records(folder):
                display.say(note)
            lay_out(checked)
        except OSError as error:
            raise RunError(f"Cannot write to {folder.root}: {error}") from None
        for name in logger_names(config):
            logger = loggers.enter_context(closing(Logger(name, folder, janitor, display.say)))
            display.loggers.append(logger.log)
        with open_launcher(config, folder, janitor) as launcher:
            return Driver(config, checked.model, folder, launcher, display, programs).run(
                stop_signal
            )


def open_display(checked: CheckedRun, steps: int | None = None) -> Display:
    evaluated = [task for task in checked.config.tasks() if task.is_held_out]
    is_right_or_wrong = all(task.reward.fn in ("math", "exact") for task in evaluated)
    name = "loss" if checked.config.is_supervised else "accuracy" if is_right_or_wrong else "reward"
    return Display(steps or checked.config.run.steps, name)


@contextmanager
def open_launcher(config: Config, folder: RunFolder, janitor: Janitor) -> Iterator[Launcher]:
    if config.run.launcher == "local":
        with closing(LocalLauncher(config, janitor)) as local:
            yield local
        return
    with connected(config, folder):
        from asyncrl.launch.ray.launcher import RayLauncher

        with closing(RayLauncher(config, janitor)) as on_ray:
            yield on_ray


def lay_out(checked: CheckedRun) -> None:
    """Write all that the roles read."""
    folder = checked.folder
    forget_earlier_start(folder)
    folder.mark(checked.identity)
    write_atomically(folder.config, dump_config(checked.config).encode())
    for path in (folder.samples, folder.checkpoints, folder.logs):
        path.mkdir(exist_ok=True)

    make_live(folder)
    save_sources(folder.sources)
    for kind, sources in (("train", checked.train), ("eval", checked.eval)):
        for number, source in enumerate(sources):
            with source.spool:
                stem = folder.prompts / f"{kind}-{number}"
                save_table(stem, source.info, source.spool, source.index)
            if source.images:
                source.images.save(folder.images)
    save_model_files(checked.source, folder.live / "model_files", checked.config.data.image_args)
    replace_folder(folder.live / "model_files", folder.model_files, OPTIONAL_MODEL_FILES)
    write_case(checked.miniature, checked.source.architecture, checked.config, folder.parity)
    # The run's exports must include that adapter.
    if checked.config.lora.rank and checked.source.folders.adapter:
        copy_adapter(checked.source.folders, folder.live / "first_adapter")
        for file in (folder.live / "first_adapter").iterdir():
            sync(file)
        replace_folder(folder.live / "first_adapter", folder.first_adapter, COPIED_FILES)
    else:
        delete_ours(folder.first_adapter, COPIED_FILES)


def forget_earlier_start(folder: RunFolder) -> None:
    """Remove the last status, and in a copy, what leads to the original's job and wandb run."""
    folder.status.unlink(missing_ok=True)
    if read_job(folder) is None:
        folder.job.unlink(missing_ok=True)
    if folder.is_copy_of(folder.last_root()):
        (folder.wandb / "id").unlink(missing_ok=True)


def make_live(folder: RunFolder) -> None:
    """Make a fresh private folder, with the key that the roles sign their messages with."""
    shutil.rmtree(folder.live, ignore_errors=True)
    folder.live.mkdir(mode=0o700)
    folder.requests.mkdir()
    with os.fdopen(os.open(folder.key, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
        file.write(secrets.token_hex(32))


def how_to_resume(folder: RunFolder, config: Config) -> str:
    step = checkpoints.latest_step(folder)
    where = "before anything was trained" if step is None else f"at step {step}"
    return (
        f"Stopped {where}. To go on: asyncrl {config.mode.value} {shlex.quote(str(folder.config))}"
    )
