"""The pool of workers grows while calls are slow, and lets no group of calls take them all."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, replace
from typing import Any

from asyncrl.tasks.user_code import known_sources
from asyncrl.tasks.workers.backlog import Backlog, Call
from asyncrl.tasks.workers.calls import CallResult, FunctionLoader
from asyncrl.tasks.workers.process import GROW_AGAIN_AFTER_S, Worker, WorkerError

SLOW_S = 0.1  # a call this long is waiting for something, so another process would help
PATIENCE_S = 0.5  # how long a call waits before another worker is started for it
SPARE_IDLE_S = 120
RETRY_AFTER_S = 0.25  # doubled each time


@dataclass(frozen=True)
class PoolLimits:
    """These limits bound a pool's size, and the time and retries that it gives to a call."""

    workers: int
    max_workers: int
    timeout_s: float
    timeout_setting: str  # the name of the setting behind timeout_s, for errors
    start_s: float  # for a worker to load the function
    retries: int = 0


class Pool:
    """A pool runs one function in worker processes.

    A thread for each worker does the waiting, so the caller never blocks. If the pool itself
    fails, all of its futures raise that error. A function that cannot be loaded is such a failure
    with `must_load`, and otherwise an error of each call.
    """

    def __init__(self, load: FunctionLoader, limits: PoolLimits, must_load: bool = False) -> None:
        self._load, self._limits, self._must_load = load, limits, must_load
        self.failure: BaseException | None = None
        self._changed = threading.Condition()  # guards all below
        self._sources = known_sources()
        self._backlog = Backlog(most_per_group=max(1, limits.max_workers // 2))
        self._workers: dict[threading.Thread, Worker | None] = {}
        self._may_grow_at = 0.0
        self._closed = False
        with self._changed:
            for _ in range(limits.workers):
                self._add_worker()
        self._start_thread("pool", self._grow_when_needed)

    def submit(self, job: Any, group: Hashable = None) -> Future[CallResult]:
        """Queue a call of the function with `job`.

        When a call has failed for good, the calls of its group that still wait fail with it. The
        future may be cancelled at any time: the call is then neither started nor tried again.
        """
        call = Call(job, object() if group is None else group)
        with self._changed:
            if self._closed:
                self._abandon(call)
            else:
                self._backlog.add(call)
                self._changed.notify()
        return call.future

    def close(self) -> None:
        """Cancel all calls, and end the workers with everything that they have started."""
        with self._changed:
            self._closed = True
            calls, workers = self._backlog.take_all(), list(filter(None, self._workers.values()))
            self._changed.notify_all()
        for worker in workers:
            worker.begin_to_kill()
        for call in calls:
            self._abandon(call)
        for worker in workers:
            worker.kill()

    def _abandon(self, call: Call) -> None:
        if self.failure is None:
            call.future.cancel()
            return
        with contextlib.suppress(InvalidStateError):  # it was cancelled
            call.future.set_exception(self.failure)

    def _start_thread(self, name: str, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                with self._changed:
                    if not self._closed:
                        self.failure, self._closed = error, True
                self.close()

        thread = threading.Thread(target=guarded, name=name, daemon=True)
        thread.start()
        return thread

    def _add_worker(self) -> None:
        self._workers[self._start_thread("worker", self._serve)] = None

    def _grow_when_needed(self) -> None:
        while not self._closed:
            time.sleep(SLOW_S)
            with self._changed:
                now, call = time.monotonic(), self._backlog.next_call()
                slow = sum(now - each.since > SLOW_S for each in self._backlog.running)
                has_room = slow == len(self._workers) < self._limits.max_workers
                if has_room and call and now - call.since > PATIENCE_S and now > self._may_grow_at:
                    try:
                        self._add_worker()
                    except RuntimeError as error:  # there are too many threads
                        self._pause_growth(error)

    def _pause_growth(self, reason: object) -> None:
        self._may_grow_at = time.monotonic() + GROW_AGAIN_AFTER_S
        print(f"An extra worker could not start, so the others go on: {reason}", file=sys.stderr)

    def _serve(self) -> None:
        """Run one worker after another, until this thread is not needed."""
        is_needed = True
        while is_needed:
            try:
                with self._changed:  # so that none starts after close
                    if self._closed:
                        return
                    worker = self._workers[threading.current_thread()] = Worker()
                with contextlib.closing(worker):
                    is_needed = self._serve_with(worker)
            except (OSError, WorkerError) as error:
                if not self._retire_after(error):
                    raise
                return

    def _serve_with(self, worker: Worker) -> bool:
        """Make calls until the worker has ended, and return whether another should follow it."""
        limits = self._limits
        loaded = worker.load(self._load, self._sources, limits.start_s)
        if loaded.error is None:
            with self._changed:
                self._sources = loaded.value | self._sources
        elif self._must_load:
            raise WorkerError(f"A worker could not load its function. {loaded.error}")
        elif self._retire_after(loaded.error):
            return False
        while call := self._take_call():
            outcome = loaded
            if loaded.error is None:
                outcome = worker.call(call.job, limits.timeout_s, limits.timeout_setting)
            self._settle(call, outcome)
            if not worker.is_usable:
                return True
        return False

    def _retire_after(self, failed_start: object) -> bool:
        with self._changed:
            if is_retired := not self._closed and self._retire():
                self._pause_growth(failed_start)
            return is_retired

    def _retire(self) -> bool:
        """Take this thread's worker out of the pool if it is an extra one, and return whether."""
        if is_extra := len(self._workers) > self._limits.workers:
            del self._workers[threading.current_thread()]
        return is_extra

    def _take_call(self) -> Call | None:
        """Wait for this worker's next call. Return None when the worker is no longer needed."""
        idle_since = time.monotonic()
        with self._changed:
            while not self._closed:
                if call := self._backlog.next_call():
                    self._backlog.start(call)
                    return call
                if time.monotonic() - idle_since > SPARE_IDLE_S and self._retire():
                    break
                self._changed.wait(SLOW_S)
            return None

    def _settle(self, call: Call, outcome: CallResult) -> None:
        with self._changed:
            if self._closed:
                return  # close settles every call
            self._backlog.running.remove(call)
            if call.future.cancelled():
                return
            settled = [call]
            if outcome.error is not None:
                if call.retries < self._limits.retries:
                    self._backlog.retry(call, RETRY_AFTER_S * 2 ** min(call.retries, 7))
                    return
                settled += self._backlog.take_group(call.group)
        for each in settled:
            with contextlib.suppress(InvalidStateError):  # it was cancelled
                each.future.set_result(replace(outcome, retries=each.retries))
