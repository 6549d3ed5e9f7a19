"""Measure the CPU time that a token costs on its way from SGLang's scheduler to the queue.

The real server samples 256 responses of a tiny model at once, and the real rollouter sends them to
a socket. The baseline is the same run with one event for each token.
"""

import argparse
import tempfile
import time
import unittest.mock
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil

from asyncrl import load_config
from asyncrl.launch.preflight import preflight
from asyncrl.models.source import save_model_files
from asyncrl.rollout import running_task
from asyncrl.rollout.engines.sglang.engine import SglangEngine
from asyncrl.rollout.engines.sglang.server import Server
from asyncrl.rollout.rollouter import Rollouter, SourceRunners
from asyncrl.trajectory import Ints, Prompt, Trajectory
from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Listener
from tests.support.emulated.replica import Rewards
from tests.support.tiny import make_task

KEY = b"benchmark"
STREAMS = 256


def sample(rollouter: Rollouter, queue: Listener, http: psutil.Process, length: int) -> list[float]:
    """Return the microseconds of CPU time for each token, in the HTTP process and the rollouter."""
    prompt = Prompt("benchmark", 0, Ints(range(5, 21)), "{}")
    sampling = m.Sampling(length, 1.0, may_stop=False)
    http_before, own_s, scored = sum(http.cpu_times()[:2]), -time.thread_time(), 0
    tasks = [m.Task(lease, prompt, Trajectory(), sampling, 0) for lease in range(STREAMS)]
    rollouter.start_tasks(*m.Sample.all_for(tasks))
    while scored < STREAMS:
        rollouter.work_once()
        own_s += time.thread_time()  # reading the messages is the queue's work
        scored += sum(isinstance(message, m.Scored) for _, message in queue.receive(0))
        own_s -= time.thread_time()
    spent = sum(http.cpu_times()[:2]) - http_before, own_s + time.thread_time()
    return [seconds / (STREAMS * length) * 1e6 for seconds in spent]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=512, help="tokens in each response")
    parser.add_argument("--intervals", type=int, nargs="+", default=[1, 64])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, closing(Listener(KEY)) as queue:
        folder = Path(scratch)
        settings = [
            f"rollout={{engine: sglang, max_running: {STREAMS}, max_new_tokens: {options.length}}}",
            f"rollout.sglang_args.max_total_tokens={STREAMS * (options.length + 64)}",
        ]
        checked = preflight(load_config(None, [*make_task(folder), *settings]))
        config, model, files = checked.config, checked.model, folder / "files"
        save_model_files(checked.source, files)
        server = Server(config, model, files, folder, folder / "log", seed=0)
        with closing(SglangEngine(server, model)) as engine:
            engine.load(folder / "model", 0)
            spec = SimpleNamespace(
                model=model, queue=queue.address, name="replica", attempt=0, ip="", index=0
            )
            role: Any = SimpleNamespace(
                spec=spec,
                config=config,
                key=KEY,
                folder=SimpleNamespace(model_files=files),
                heartbeat=SimpleNamespace(advance=lambda: None),
            )
            weights: Any = SimpleNamespace(relay="", is_fetching=False, poll=lambda: None)
            rollouter = Rollouter(role, engine, weights, [SourceRunners(Rewards())])
            http = psutil.Process(server._process.pid)
            sample(rollouter, queue, http, 8)  # to warm up
            print("| Tokens an event | HTTP process, us a token | Rollouter | Share of the first |")
            totals = []
            for interval in options.intervals:
                with unittest.mock.patch.object(running_task, "REPORT_EVERY", interval):
                    in_http, own = sample(rollouter, queue, http, options.length)
                totals.append(in_http + own)
                print(f"| {interval} | {in_http:.1f} | {own:.1f} | {totals[-1] / totals[0]:.2f} |")
            rollouter.queue.close()


if __name__ == "__main__":
    main()
