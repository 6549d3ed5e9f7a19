"""`asyncrl status` shows a run's state, whether the run is live, queued or ended."""

import json
from typing import Any

from asyncrl.cli.arguments import Json, RunArgument, folder_from
from asyncrl.launch.slurm.job import active_job
from asyncrl.records import checkpoints
from asyncrl.records.folder import RunFolder
from asyncrl.records.links import require_target
from asyncrl.records.terminal import as_text


def status(run: RunArgument, as_json: Json = False) -> None:
    """Show a run's state, step and checkpoints, and what each process is doing.

    The run may be training, waiting in Slurm, or over. If it failed, the error is shown.

    Example:

        asyncrl status runs/a
    """
    state = read_status(folder_from(run))
    if as_json:
        print(json.dumps(state))
        return
    print(f"{state['state']} at step {state['step']}; restarts: {state['restarts']}")
    print(f"checkpoints: {', '.join(map(str, state['checkpoints'])) or 'none'}")
    if state["groups"]:
        print("groups: " + ", ".join(f"{n} {name}" for name, n in state["groups"].items()))
    if state["given_up"]:
        print(f"given up: {', '.join(state['given_up'])}")
    if state["error"]:
        print(as_text(f"error: {state['error']}"))
    for role in state["roles"]:
        where = f"{role['host']} pid {role['pid']}" if role["pid"] else "no process yet"
        print(f"{role['name']:<11} {where}: {role['doing']}")


def read_status(folder: RunFolder) -> dict[str, Any]:
    """Return a run's last status, corrected for a run that was killed or waits in Slurm."""
    is_live = folder.is_live()  # asked first: a run writes its last status before it unlocks
    require_target(folder.checkpoints)
    saved = checkpoints.saved_steps(folder)
    state = {"state": "starting", "step": max(saved, default=0), "restarts": 0, "groups": {}}
    state |= {"roles": [], "checkpoints": saved, "given_up": [], "error": None}
    state |= folder.read_status() or {}
    if not is_live and state["state"] in ("starting", "running", "stopping"):
        is_new_fork = folder.origin() is not None and not folder.logs.exists()
        has_started = folder.status.exists() or not (folder.job.exists() or is_new_fork)
        state |= {"state": "killed" if has_started else "stopped", "roles": []}
    if not is_live and state["state"] != "finished" and (job := active_job(folder)):
        state |= {"state": "queued", "job": job.id}
    return state
