"""The kinds of fault. Each function inflicts one, and checks that the run reacts as it should."""

import itertools
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.chaos.victim import FROZEN_S, Victim

DISK_MIB = 512
TARGETS = ["driver", "queue", "learner-0", "learner-1", "rollout-0", "rollout-1"]
PHASES = ["sampling", "training", "publishing", "saving", "committing"]
FULL_DISK = "the disk fills"


class Fault(NamedTuple):
    kind: str
    inflict: Callable[[Victim], None]
    detail: str = ""


def signal_a_process(victim: Victim, target: str, name: str, phase: str) -> None:
    run = victim.run
    pid = run.driver.pid if target == "driver" else run.pid(target)
    victim.triggers.arm(phase, "signal", pid=pid, signal=signal.Signals[name])
    victim.wait_until(lambda: victim.triggers.has_fired(phase))
    if target != "driver":
        victim.wait_for_restart()
    elif name == "SIGSTOP":
        time.sleep(FROZEN_S + 1)
        run.driver.send_signal(signal.SIGCONT)
        time.sleep(1)
    else:
        victim.wait_for_exit(-signal.SIGKILL, can_save=False)
        victim.start()


def fill_the_disk(victim: Victim) -> None:
    filler = victim.disk / "filler"
    victim.triggers.arm("saving", "fill_disk", file=str(filler), at_most_mib=DISK_MIB)
    victim.wait_for_exit(1, "The disk is full", can_save=False)
    filler.unlink()
    victim.start()


def close_the_pipe(victim: Victim) -> None:
    victim.run.close_pipe()
    if victim.chance.random() < 0.5:
        victim.run.driver.send_signal(signal.SIGINT)
    victim.wait_for_exit(0)
    victim.start()


def hang_up(victim: Victim) -> None:
    victim.run.driver.send_signal(signal.SIGHUP)
    victim.wait_for_exit(0)


def stall(victim: Victim) -> None:
    victim.triggers.arm("publishing", "hang", repeat=True)
    victim.wait_for_exit(1, "The run stalled")
    (victim.triggers.folder / "publishing").unlink()
    victim.start()


def fail_every_reward(victim: Victim) -> None:
    (order := victim.triggers.folder / "every reward raises").touch()
    victim.wait_for_exit(1, "as ordered")
    order.unlink()
    victim.start()


def break_a_role(victim: Victim, phase: str, action: str) -> None:
    victim.triggers.arm(phase, action)
    victim.wait_for_restart()


def fail_a_worker_start(victim: Victim) -> None:
    """A replica is killed, and its successor cannot start a worker."""
    victim.triggers.arm("starting a worker", "raise", after_start=time.time())
    signal_a_process(victim, "rollout-0", "SIGKILL", "sampling")
    victim.wait_for_restart()


def keep_killing_a_replica(victim: Victim) -> None:
    hang_up(victim)
    victim.start("faults.max_restarts=1")
    victim.wait_for_training()
    signal_a_process(victim, "rollout-1", "SIGKILL", "sampling")
    victim.wait_until(lambda: victim.run.pid("rollout-1"))
    victim.triggers.arm("sampling", "signal", pid=victim.run.pid("rollout-1"), signal=9)
    victim.wait_until(lambda: "rollout-1 is given up" in victim.run.output)
    for _ in range(3):  # and so past an evaluation, which was that replica's work
        victim.wait_for_training()
    hang_up(victim)
    victim.start()


def move_the_folder(victim: Victim) -> None:
    """The run goes on in a copy, and the original is deleted."""
    hang_up(victim)
    original, victim.folder = victim.folder, victim.disk / f"run-{victim.starts}"
    shutil.copytree(original, victim.folder, symlinks=True)
    shutil.rmtree(original)
    victim.start()


def damage_a_checkpoint(victim: Victim) -> None:
    hang_up(victim)
    file = victim.chance.choice(sorted(victim.checkpoints()[-1].glob("learner/*.distcp")))
    with file.open("r+b") as stream:
        stream.seek(file.stat().st_size // 2)
        stream.write(bytes(4096)) if victim.chance.random() < 0.5 else stream.truncate()
    victim.start()
    victim.wait_for_exit(2, file.name, can_save=False)
    advice = next(line for line in victim.run.output.splitlines() if line.startswith("  mv "))
    subprocess.run(shlex.split(advice), check=True)
    victim.start()


def edit_the_reward(victim: Victim) -> None:
    """A crash has a new worker start while the file is edited."""
    source = victim.code.read_text()
    victim.code.write_text(source.replace("VERSION = 1", "VERSION = 2"))
    order_users_code(victim, "reward", "crashes")
    victim.wait_for_training()
    victim.code.write_text(source)


def order_users_code(victim: Victim, who: str, order: str) -> None:
    (draft := victim.triggers.folder / "draft").write_text(order)
    draft.rename(victim.triggers.folder / who)
    victim.wait_until(lambda: victim.triggers.has_fired(who))


def take_the_judge_away(victim: Victim, outage: str) -> None:
    """Most outages are short. Some outlast faults.stall_s, and all outlast reward.timeout_s."""
    victim.judge.go_away(outage, victim.chance.choice([2.5] * 5 + [11]), victim.wait_until)


def hang_up_and_resume(victim: Victim) -> None:
    hang_up(victim)
    victim.start()


SIGNALS = [
    Fault(
        f"{target.partition('-')[0]} gets {name}",
        partial(signal_a_process, target=target, name=name, phase=phase),
        f"({target}, during {phase})",
    )
    for target, name, phase in itertools.product(TARGETS, ["SIGKILL", "SIGSTOP"], PHASES)
]
# These end the run or restart a role, and so take many seconds each.
UPHEAVALS = [
    Fault(FULL_DISK, fill_the_disk),
    Fault("the pipe closes", close_the_pipe),
    Fault("the terminal hangs up", hang_up_and_resume),
    Fault("the run stalls", stall),
    Fault("every reward raises", fail_every_reward),
    Fault("an engine idles", partial(break_a_role, phase="sampling", action="hang")),
    Fault("an engine spins", partial(break_a_role, phase="sampling", action="spin")),
    Fault("a thread dies", partial(break_a_role, phase="publishing", action="raise")),
    Fault("a worker cannot start", fail_a_worker_start),
    Fault("a replica keeps failing", keep_killing_a_replica),
    Fault("the folder moves", move_the_folder),
    Fault("a checkpoint is damaged", damage_a_checkpoint),
]
BOTH = ["raises", "crashes", "hangs", "forks", "leaves a child"]
ORDERS = {"reward": [*BOTH, "signals its group", "is huge"], "tool": [*BOTH, "exits", "is slow"]}
# The run must ride these out with no restart.
MISHAPS = [
    *(
        Fault(f"a {who} {order}", partial(order_users_code, who=who, order=order))
        for who, orders in ORDERS.items()
        for order in orders
    ),
    *(
        Fault(f"the judge {outage}", partial(take_the_judge_away, outage=outage))
        for outage in ["answers 429", "answers 503", "hangs up"]
    ),
    Fault("the reward's file is edited", edit_the_reward),
]
DECK = SIGNALS + 4 * UPHEAVALS + 11 * MISHAPS
