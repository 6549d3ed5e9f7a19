"""Scoring in worker processes. A call that overruns is killed, which a thread could not be."""

import json
import multiprocessing
import queue
import threading
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection

from asyncrl.config.schema import RewardSettings
from asyncrl.rewards.load import load_reward

ATTEMPTS = 2
MAX_ERROR_CHARACTERS = 4000


@dataclass(frozen=True)
class Score:
    reward: float | None = None
    error: str | None = None  # an error is never taken for a wrong answer


class RewardPool:
    """A thread for each worker process does the waiting, so the caller never blocks."""

    def __init__(self, settings: RewardSettings, start_s: float) -> None:
        self._timeout_s = settings.timeout_s
        self._workers = [_Worker(settings.fn, start_s) for _ in range(settings.workers)]
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(settings.workers, thread_name_prefix="reward")

    def submit(self, response: str, reference: str) -> Future[Score]:
        return self._threads.submit(self._score, response, reference)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()

    def _score(self, response: str, reference: str) -> Score:
        worker = self._idle.get_nowait()  # there are as many workers as threads
        try:
            for _ in range(ATTEMPTS):
                score = worker.score(response, reference, self._timeout_s)
                if score.error is None:
                    break
            return score
        finally:
            self._idle.put(worker)


class _Worker:
    def __init__(self, name: str, start_s: float) -> None:
        self._name = name
        self._start_s = start_s
        self._closed = self._loaded = False
        self._lock = threading.Lock()  # so that no process starts after close
        self._start()

    def score(self, response: str, reference: str, timeout_s: float) -> Score:
        try:
            if not self._loaded:  # importing the reward does not count against its timeout
                self._receive(self._start_s)
                self._loaded = True
            self._pipe.send((response, reference))
            return self._receive(timeout_s)
        except TimeoutError:
            error = f"The reward gave no result within reward.timeout_s={timeout_s:g}."
        except (EOFError, OSError):
            error = "The reward's process died."
        with self._lock:
            self._process.kill()
            self._pipe.close()
            if not self._closed:
                self._start()
        return Score(error=error)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._process.kill()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(self._name, theirs))
        self._process.start()
        self._loaded = False
        theirs.close()

    def _receive(self, timeout_s: float) -> Score:
        if not self._pipe.poll(timeout_s):
            raise TimeoutError
        return self._pipe.recv()


def _work(name: str, pipe: Connection) -> None:
    reward = load_reward(name)
    pipe.send(Score())
    while True:
        response, reference = pipe.recv()
        try:
            pipe.send(Score(reward=reward(response, json.loads(reference))))
        except Exception:
            pipe.send(Score(error=traceback.format_exc()[-MAX_ERROR_CHARACTERS:]))
