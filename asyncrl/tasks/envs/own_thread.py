"""The sync code of an environment or an agent runs on a thread of its episode's own."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class OwnThread:
    """This thread makes all of one episode's calls, as SQLite needs.

    Unlike a pool's thread, it can be abandoned.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._calls = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="environment", daemon=True).start()

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((work, future))
        return future

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        for work, future in iter(self._calls.get, None):
            if not future.set_running_or_notify_cancel():
                continue
            try:
                future.set_result(work())
            except BaseException as error:
                if isinstance(error, Exception) and not isinstance(error, StopIteration):
                    future.set_exception(error)
                else:  # asyncio cannot pass these on
                    stand_in = RuntimeError(repr(error))
                    future.set_exception(stand_in.with_traceback(error.__traceback__))
