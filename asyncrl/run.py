"""A whole run: check, lay out the folder, start the roles, supervise, finish."""

import json
import os
import secrets
import shlex
import shutil
from contextlib import closing
from pathlib import Path

from asyncrl.config import Config, dump_config
from asyncrl.data.table import SCHEMA, write_table
from asyncrl.errors import RunError
from asyncrl.launch.local import LocalLauncher
from asyncrl.launch.signals import stop_on_signals
from asyncrl.launch.supervisor import Supervisor
from asyncrl.metrics.display import Display
from asyncrl.models.source import save_model_files
from asyncrl.preflight import Plan, preflight
from asyncrl.preflight.describe import describe
from asyncrl.store import checkpoints
from asyncrl.store.files import read_rows, replace_folder, write_atomically
from asyncrl.store.folder import FORMAT, RunFolder


def run(config: Config) -> Path:
    plan = preflight(config)
    config, folder = plan.config, plan.folder
    score_name = "accuracy" if config.reward.fn == "math" else "reward"
    with (
        folder.lock() as lock,
        stop_on_signals() as stop_signal,
        closing(LocalLauncher(config, folder, lock)) as launcher,
        Display(config.run.steps, score_name) as display,
    ):
        display.say("\n".join(describe(plan)))
        try:
            lay_out(plan)
        except OSError as error:
            raise RunError(f"Cannot write to {folder.root}: {error}") from None
        finished = Supervisor(config, plan.model, folder, launcher, display, stop_signal).run()

    if finished:
        display.summarize(read_rows(folder.evals))
        display.say(f"The trained model is in {folder.model}")
    else:
        display.say(how_to_resume(folder))
    return folder.root


def lay_out(plan: Plan) -> None:
    """Write all that the roles read."""
    folder = plan.folder
    marker = {"format": FORMAT, "identity": plan.identity}
    write_atomically(folder.marker, json.dumps(marker, indent=2).encode())
    write_atomically(folder.config, dump_config(plan.config).encode())
    for path in (folder.samples, folder.checkpoints, folder.logs):
        path.mkdir(exist_ok=True)

    folder.status.unlink(missing_ok=True)
    shutil.rmtree(folder.live, ignore_errors=True)
    folder.live.mkdir(mode=0o700)
    with os.fdopen(os.open(folder.key, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
        file.write(secrets.token_hex(32))
    write_table(plan.train.table, folder.train_prompts)
    write_table(plan.eval.table if plan.eval else SCHEMA.empty_table(), folder.eval_prompts)
    save_model_files(plan.source, folder.live / "model_files")
    replace_folder(folder.live / "model_files", folder.model_files)


def how_to_resume(folder: RunFolder) -> str:
    step = checkpoints.latest_step(folder)
    where = "before anything was trained" if step is None else f"at step {step}"
    return f"Stopped {where}. To go on: asyncrl train {shlex.quote(str(folder.config))}"
