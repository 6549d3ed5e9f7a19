"""Measure how busy 256 episodes keep one replica's engine, against single-turn sampling.

The real rollouter plays episodes of four turns, and a new one starts whenever one ends. Between two
turns a tool sleeps. The engine samples each turn to a random length, and the benchmark then puts a
tool call in place of the turn's last token, since a random model would make none.
"""

import argparse
import itertools
import json
import logging
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from asyncrl import Config, load_config
from asyncrl.commands.plan.costs import Costs
from asyncrl.config.env import EnvSettings
from asyncrl.launch.preflight import preflight
from asyncrl.models.source import save_model_files
from asyncrl.role import ModelFacts
from asyncrl.rollout.engines.embedded import EmbeddedEngine
from asyncrl.rollout.engines.interface import Output, Request
from asyncrl.rollout.engines.sglang.engine import SglangEngine
from asyncrl.rollout.engines.sglang.server import Server
from asyncrl.rollout.rollouter import Rollouter, SourceRunners
from asyncrl.tasks.data.render import load_renderer
from asyncrl.tasks.envs.episodes import Episodes
from asyncrl.tasks.envs.tools import tool_schemas
from asyncrl.trajectory import Ints, Prompt, Trajectory
from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Listener
from tests.support.emulated import replica
from tests.support.tiny import SPECIAL, WORDS, make_model, make_task

KEY = b"benchmark"
AT_ONCE, TURNS = 256, 4
CALL = '<tool_call>{"name":"nap","arguments":{}}</tool_call>'
CALL_TOKEN, OTHER_TOKEN = len(SPECIAL), len(SPECIAL) + 1
GPU_LIKE = Costs(decode_step_s=0.006, decode_token_s=4e-5, context_token_s=0, train_token_s=0)
USER_CODE = """
import asyncio, random, time
def nap():
    time.sleep(random.uniform(0, 2 * {sleep_s}))
    return "w1 w2"

async def agent(row, base_url, api_key):
    from openai import AsyncOpenAI
    chat = [dict(role="user", content="w1 w2 w3")]
    tools = [dict(type="function", function=dict(name="nap", parameters=dict(type="object")))]
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for turn in range({turns}):
            if turn:
                await asyncio.sleep(random.uniform(0, 2 * {sleep_s}))
                chat.append(dict(role="tool", tool_call_id=chat[-1].tool_calls[0].id, content="w1"))
            completion = await client.chat.completions.create(model="x", messages=chat, tools=tools)
            chat.append(completion.choices[0].message)
    return 1
"""


class Watched:
    """This wraps an engine, to set the lengths, to end each turn with a call, and to count."""

    def __init__(self, engine: Any, lengths: Iterator[int]) -> None:
        self._engine, self._lengths = engine, lengths
        self.cancel, self.tokens, self.cpu_s = engine.cancel, 0, 0.0

    def submit(self, request: Request) -> None:
        request.max_tokens, request.may_stop = next(self._lengths), False
        self._engine.submit(request)

    def poll(self) -> list[Output]:
        began, polled, outputs = time.thread_time(), self._engine.poll(), []
        self.cpu_s += time.thread_time() - began
        for output in polled:
            self.tokens += len(output.tokens)
            tokens = [OTHER_TOKEN if token <= CALL_TOKEN else token for token in output.tokens]
            if output.finish:
                tokens[-1:] = [CALL_TOKEN][: len(tokens)]
            outputs.append(replace(output, tokens=tokens, finish=output.finish and "stop"))
        return outputs


def measure(role: Any, engine: Any, env: EnvSettings, options: Any) -> list[float]:
    """Return the tokens, time with a request, requests and engine's CPU time, for a second."""
    chance, turns = random.Random(0), 1 if env.has_episodes else TURNS
    bounds = options.turn_tokens // 2, 3 * options.turn_tokens // 2
    lengths = (sum(chance.randint(*bounds) for _ in range(turns)) for _ in itertools.count())
    watched: Any = Watched(engine, lengths)
    with ExitStack() as stack:
        queue, episodes = stack.enter_context(closing(Listener(KEY))), None
        if env.has_episodes:
            renderer = load_renderer(role.folder.model_files, role.config.data, tool_schemas(env))
            episodes = stack.enter_context(closing(Episodes(env, renderer, start_s=120)))
        role.spec.queue = queue.address
        weights: Any = SimpleNamespace(relay="", is_fetching=False, poll=lambda: None)
        rollouter = Rollouter(role, watched, weights, [SourceRunners(replica.Rewards(), episodes)])
        stack.callback(rollouter.queue.close)
        work = keep_full(rollouter, queue)
        for seconds in (options.warmup, options.seconds):
            watched.tokens, watched.cpu_s, busy_s, request_s = 0, 0.0, 0.0, 0.0
            began = last = time.monotonic()
            while last - began < seconds:
                requests = next(work)
                elapsed, last = time.monotonic() - last, time.monotonic()
                busy_s, request_s = (
                    busy_s + elapsed * bool(requests),
                    request_s + elapsed * requests,
                )
    return [total / (last - began) for total in (watched.tokens, busy_s, request_s, watched.cpu_s)]


def keep_full(rollouter: Rollouter, queue: Listener) -> Iterator[int]:
    """Start a task for each that ends. After each pass, yield the number of requests."""
    prompt = Prompt("benchmark", 0, Ints(range(6, 22)), json.dumps({"row": {}}))
    sampling, leases, free = m.Sampling(4096, 1.0), itertools.count(), AT_ONCE
    while True:
        tasks = [m.Task(next(leases), prompt, Trajectory(), sampling, 0) for _ in range(free)]
        for message in m.Sample.all_for(tasks):
            rollouter.start_tasks(message)
        rollouter.work_once()
        ended = [message for _, message in queue.receive(0) if isinstance(message, m.Scored)]
        if errors := [message.error for message in ended if message.error]:
            raise RuntimeError(errors[0])
        free = len(ended)
        yield len(rollouter.sampling)


class PacedEngine(replica.Engine):
    """Like a client of a server, this engine's poll waits a moment if it has nothing."""

    def poll(self) -> list[Output]:
        if not (outputs := super().poll()):
            time.sleep(0.002)
        return outputs

    def close(self) -> None:
        pass


def start_engine(name: str, config: Config, model: ModelFacts, folder: Path) -> Any:
    if name == "emulated":
        return PacedEngine(GPU_LIKE, 1.0, config)
    if name == "sglang":
        server = Server(config, model, folder / "files", folder, folder / "log", seed=0)
        engine: Any = SglangEngine(server, model)
    else:
        engine = EmbeddedEngine(config, model, folder / "files", seed=0)
    engine.load(folder / "model", 0)
    return engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["embedded", "sglang", "emulated"])
    parser.add_argument("--turn-tokens", type=int, default=256, help="a turn's mean length")
    parser.add_argument("--sleep", type=float, default=0.5, help="a tool's mean time in seconds")
    parser.add_argument("--warmup", type=float, default=30)
    parser.add_argument("--seconds", type=float, default=90)
    options = parser.parse_args()
    logging.getLogger("asyncio").disabled = True  # It would list each episode that is left running.
    with tempfile.TemporaryDirectory() as scratch:
        folder, context = Path(scratch), 2 * TURNS * options.turn_tokens
        settings = [*make_task(folder), f"rollout.max_running={AT_ONCE}"]
        settings += [f"rollout.max_new_tokens={context}", "data.max_prompt_tokens=256"]
        make_model(folder / "model", known=[CALL, *WORDS[1:]], max_position_embeddings=8192)
        if options.engine == "sglang":
            settings += ["rollout.engine=sglang"]
            settings += [f"rollout.sglang_args.max_total_tokens={AT_ONCE * context}"]
        checked = preflight(load_config(None, settings))
        save_model_files(checked.source, folder / "files")
        (code := folder / "code.py").write_text(
            USER_CODE.format(sleep_s=options.sleep, turns=TURNS)
        )
        role = SimpleNamespace(
            spec=SimpleNamespace(model=checked.model, name="replica", attempt=0, ip="", index=0),
            config=checked.config,
            key=KEY,
            folder=SimpleNamespace(model_files=folder / "files"),
            heartbeat=SimpleNamespace(advance=lambda: None),
        )
        envs = {
            "Single turns": EnvSettings(),
            "env.tools": EnvSettings(
                tools=[f"{code}:nap"], max_turns=TURNS, max_concurrent=AT_ONCE
            ),
            "env.agent": EnvSettings(agent=f"{code}:agent"),
        }
        print(
            "| | Tokens a second | Against single turns | With work | Mean requests | Computing |"
        )
        rates = []
        for name, env in envs.items():
            # Each case gets a new engine, since on a CPU, SGLang slows down as it is used.
            engine = start_engine(options.engine, checked.config, checked.model, folder)
            with closing(engine):
                rate, busy, requests, computing = measure(role, engine, env, options)
            rates.append(rate)
            row = f"{name} | {rate:,.0f} | {rate / rates[0]:.2f} | {busy:.3f} | {requests:.0f}"
            row += f" | {computing:.2f}" if options.engine == "embedded" else " |"
            print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
