"""Measure the queue and the report at a large run's size, each beside a plainer way or a small run.

`checkpoint` and `waiting` drive the queue's real core in this process. `rows` trains a tiny model.
`report` runs the command on a made-up run's folder.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil

from asyncrl import load_config
from asyncrl.queue.core import QueueCore
from asyncrl.queue.order import MixedOrder
from asyncrl.queue.scheduler import Limits, Scheduler
from asyncrl.queue.state import QueueState
from asyncrl.queue.writer import RecordWriter
from asyncrl.records.files import append_rows, read_rows
from asyncrl.records.folder import RunFolder
from asyncrl.records.samples import write_samples
from asyncrl.trajectory import Group, Ints, Prompt, Trajectory
from asyncrl.wire import messages as m
from asyncrl.wire.codec import pack
from tests.support.tiny import make_task

ASYNCRL = [sys.executable, "-m", "asyncrl"]


def made_up_groups(count: int, samples: int, length: int, version: int = 0) -> list[Group]:
    chance, groups = np.random.default_rng(0), []
    for number in range(count):
        responses = [Trajectory(finish="stop", reward=chance.random()) for _ in range(samples)]
        for response in responses:
            response.tokens.frombytes(chance.integers(5, 64, length, np.int32).tobytes())
            response.logprobs.frombytes((-chance.random(length, np.float32)).tobytes())
            response.mark_new_tokens(version, observed=False)
        groups.append(Group(number, 0, 8, Prompt("", number, Ints([1] * 200), "{}"), responses))
    return groups


def peak_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def in_own_process(work: Callable[..., None], *arguments: Any) -> None:
    """Each measurement needs a peak of memory that is its own."""
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    process.join()


def checkpoint_of(responses: int, length: int, is_plain: bool) -> None:
    config = load_config(None, ["batch={prompts: 512, samples_per_prompt: 16}"])
    state = QueueState(groups=made_up_groups(responses // 16, 16, length))
    scheduler = Scheduler(Limits(1, 512, 16, 8, 256), state.scheduler)
    for _ in state.groups:
        scheduler._admit(0)
    workload = SimpleNamespace(order=MixedOrder({}, 0, True))
    core = QueueCore(config, state, workload, [], set(), str)
    core.advance([(b"learner", m.LearnerHello())], 0.0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch))
        for path in (folder.samples, folder.checkpoint_drafts):
            path.mkdir(parents=True)
        for path in (folder.metrics, folder.ledger, folder.timeline):
            path.touch()
        writer, before, began = RecordWriter(folder, config, str), peak_bytes(), time.monotonic()
        if is_plain:
            content = pack(state)
            held_s = time.monotonic() - began
            (folder.root / "queue").write_bytes(content)
        else:
            writer.add(*core.advance([(b"learner", m.Saving(1))], 0.0).records)
            held_s = time.monotonic() - began
            while not writer._writes[0][0].done():  # the writer's thread may hold the loop up too
                pass_began = time.monotonic()
                time.sleep(0.001)
                core.advance([], 0.0)
                held_s = max(held_s, time.monotonic() - pass_began)
            writer.finish()
        way = "packed whole" if is_plain else "group by group"
        print(
            f"{responses:,} x {length:,} tokens, {way}: {before / 1e9:.2f} GB and "
            f"{peak_bytes() / before - 1:+.1%}, the loop held for {held_s:.3f} s, "
            f"written in {time.monotonic() - began:.1f} s"
        )


def checkpoint() -> None:
    for responses, length in ((8192, 8000), (115_200, 565)):
        for is_plain in (True, False):
            in_own_process(checkpoint_of, responses, length, is_plain)


def waiting() -> None:
    """Time a pass of the scheduler after a resume, when all responses wait for 64 full replicas."""
    for groups in (1200, 7200):
        limits = Limits(100, 512, 16, 32, 256)
        before = Scheduler(limits)
        for number in range(groups):
            before._admit(number // 512)
        scheduler = Scheduler(limits, before.state)
        for number in range(64):
            scheduler.replica_serves(str(number), 14)
        leases, began = scheduler.dispatch(), time.perf_counter()
        for lease in leases[:1000]:
            scheduler.trajectory_done(lease.id)
            scheduler.dispatch()
        print(f"{16 * groups:,} responses: {time.perf_counter() - began:.3f} ms a pass")


def peak_of(command: list[Any]) -> tuple[float, float]:
    """Return a command's seconds, and the most GB that its processes held together."""
    began, peak = time.monotonic(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.05)
    assert process.returncode == 0
    return time.monotonic() - began, peak / 1e9


def rows() -> None:
    for size in (10, 2**20):
        with tempfile.TemporaryDirectory() as scratch:
            task, data = make_task(Path(scratch), rows=64), Path(scratch) / "data.jsonl"
            small = read_rows(data)
            data.unlink()
            append_rows(data, [row | {"tests": os.urandom(size // 2).hex()} for row in small])
            task += ["batch={prompts: 32, samples_per_prompt: 16}", "rollout.max_running=512"]
            _, peak = peak_of([*ASYNCRL, "train", *task, "run.steps=4", f"run.dir={scratch}/run"])
        print(f"rows of {size:,} bytes: all processes hold {peak:.2f} GB at their peak")


def report(steps: int = 10_000, prompts: int = 512) -> None:
    """Every step's samples are links to one file of 512 x 8 responses of 4,000 tokens."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch) / "run")
        train = [*ASYNCRL, "train", *make_task(Path(scratch)), "run.steps=2"]
        subprocess.run([*train, f"run.dir={folder.root}"], check=True, stdout=subprocess.DEVNULL)
        row, fate = read_rows(folder.metrics)[-1], read_rows(folder.ledger)[-1]
        shutil.rmtree(folder.samples)
        write_samples(folder.samples_of(1), 1, made_up_groups(prompts, 8, 4000))
        with folder.metrics.open("w") as metrics, folder.ledger.open("w") as ledger:
            for step in range(1, steps + 1):
                figures = {"step": step, "time_s": step, "groups/admitted": step * prompts}
                print(json.dumps(row | figures), file=metrics)
                ledger.write(f"{json.dumps(fate | {'step': step})}\n" * prompts)
                if step > 1:
                    os.link(folder.samples_of(1), folder.samples_of(step))
        read_all = f"import json; [json.loads(line) for line in open({str(folder.ledger)!r})]"
        commands = {
            "parsing the whole ledger alone": [sys.executable, "-c", read_all],
            "asyncrl report": [*ASYNCRL, "report", folder.root],
        }
        for name, command in commands.items():
            seconds, peak = peak_of(command)
            print(f"{name}: {seconds:.1f} s, {peak:.2f} GB")


def main() -> None:
    parts = {part.__name__: part for part in (checkpoint, waiting, rows, report)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="by default, all")
    chosen = parser.parse_args().part
    for name in [chosen] if chosen else parts:
        parts[name]()


if __name__ == "__main__":
    main()
