"""Strikes a run at an exact moment. Active in processes that have this folder on PYTHONPATH.

The phases of a tiny model last milliseconds, so a fault timed from outside would miss them.
Instead, a JSON file named after a phase arms it: the first process to get there takes the file
and does what it says.
"""

import contextlib
import json
import os
import signal
import time
from importlib.machinery import SourceFileLoader
from pathlib import Path

STARTED_AT = time.time()
PHASES = {
    "asyncrl.rollout.rollouter": ("sampling", "Rollouter", "_add_output"),
    "asyncrl.learner.trainer": ("training", "Trainer", "_end_with_loss"),
    "asyncrl.weights.bucket_server": ("publishing", "BucketServer", "_answer"),
    "asyncrl.rollout.engines.embedded": ("loading", "EmbeddedEngine", "_place_of"),
    "torch.distributed.checkpoint.filesystem": ("saving", "_FileSystemWriter", "write_data"),
    "asyncrl.records.checkpoints": ("committing", None, "replace_folder"),
    "asyncrl.tasks.workers.process": ("starting a worker", "Worker", "__init__"),
}


def strike(order: dict, trigger: Path, owner: object) -> None:
    if order["action"] == "signal":
        os.kill(order["pid"], order["signal"])
    elif order["action"] == "hang":
        time.sleep(10**6)
    elif order["action"] == "spin":
        while True:
            pass
    elif order["action"] == "raise":
        raise MemoryError("as ordered")
    elif order["action"] == "fill_disk":
        with contextlib.suppress(OSError), open(order["file"], "wb", buffering=0) as filler:
            for _ in range(order["at_most_mib"]):
                filler.write(bytes(2**20))
    elif order["action"] == "poison_gradient":
        next(owner.policy.parameters()).main_grad.fill_(float("nan"))
    elif order["action"] == "confess_and_die":
        training = [s for s in owner.sampling.values() if s.task.group is not None]
        sampled = [list(s.trajectory.tokens) for s in training]
        trigger.with_suffix(".confession").write_text(json.dumps(sampled))
        os.kill(os.getpid(), signal.SIGKILL)


def is_the_moment(order: dict, owner: object) -> bool:
    if "tokens" in order:
        return any(len(s.trajectory.tokens) > order["tokens"] for s in owner.sampling.values())
    return order.get("after_start", 0) < STARTED_AT


def with_trigger(function, trigger: Path):
    def wrapper(*args, **kwargs):
        with contextlib.suppress(FileNotFoundError):  # not armed, or another process was quicker
            order = json.loads(trigger.read_text())
            if is_the_moment(order, args[0]):
                if not order.get("repeat"):
                    trigger.unlink()
                if order["action"] == "discard":
                    return function(*args, **kwargs).clone()
                strike(order, trigger, args[0])
        return function(*args, **kwargs)

    return wrapper


def execute_and_patch(loader, module, execute=SourceFileLoader.exec_module):
    execute(loader, module)
    if module.__name__ in PHASES:
        phase, class_name, name = PHASES[module.__name__]
        owner = getattr(module, class_name) if class_name else module
        trigger = Path(os.environ["ASYNCRL_TRIGGERS"]) / phase
        setattr(owner, name, with_trigger(getattr(owner, name), trigger))


SourceFileLoader.exec_module = execute_and_patch
