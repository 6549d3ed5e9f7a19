"""This event loop runs users' async code, and neither stops nor hangs unnoticed."""

import asyncio
import contextvars
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any

LOOK_EVERY_S = 0.25

# A task that sets this hears of each exit that one of its subtasks or callbacks raises.
ON_EXIT: contextvars.ContextVar[Callable[[BaseException], None]] = contextvars.ContextVar("on_exit")


class LoopThread:
    """This thread runs an event loop until it is closed, whatever the code on it raises."""

    def __init__(self, name: str) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_exception_handler(self._handle)
        self.failure: BaseException | None = None  # what ended the thread
        self._closed = False
        self._callback: FrameType | None = None  # the one that was running at the last look
        self._callback_since = self._looked_at = time.monotonic()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def blocked_at(self, longer_than_s: float) -> str | None:
        """Return the stack of a callback that this method has seen running for so long."""
        if (now := time.monotonic()) - self._looked_at < LOOK_EVERY_S:
            return None
        self._looked_at = now
        frame = sys._current_frames().get(self._thread.ident or 0)
        frames = [each for each, _ in traceback.walk_stack(frame)] if frame else []
        if (callback := _callback_among(reversed(frames))) is not self._callback:
            self._callback, self._callback_since = callback, now
        if callback is None or now - self._callback_since <= longer_than_s:
            return None
        return "".join(traceback.format_stack(frame, limit=frames.index(callback)))

    def blocker_context(self) -> Mapping[contextvars.ContextVar[Any], Any]:
        """Return the context variables of the callback that `blocked_at` has found."""
        return _context_of(self._callback and self._callback.f_locals["self"])

    def close(self) -> None:
        self._closed = True
        self.loop.call_soon_threadsafe(self.loop.stop)

    def _run(self) -> None:
        while not self._closed:
            try:
                self.loop.run_forever()
            except BaseException as error:  # asyncio lets SystemExit and KeyboardInterrupt through
                frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
                if (callback := _callback_among(frames)) is None:
                    self.failure = error
                    return
                traceback.print_exc()
                _tell_owner(callback.f_locals["self"], error)

    def _handle(self, loop: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
        """Log an error that nothing awaits. A callback's is an exit if it is no `Exception`."""
        loop.default_exception_handler(context)
        error = context.get("exception")
        if isinstance(error, BaseException) and not isinstance(error, _ONLY_LOGGED):
            _tell_owner(context.get("handle"), error)


_ONLY_LOGGED = (Exception, asyncio.CancelledError)


def _callback_among(frames: Iterable[FrameType]) -> FrameType | None:
    """Return the first frame in which asyncio runs a callback, or one step of a task."""
    return next((frame for frame in frames if frame.f_code is asyncio.Handle._run.__code__), None)


def _tell_owner(handle: object, error: BaseException) -> None:
    if on_exit := _context_of(handle).get(ON_EXIT):
        on_exit(error)


def _context_of(handle: object) -> Mapping[contextvars.ContextVar[Any], Any]:
    return getattr(handle, "_context", {})  # Python 3.11 has no public name for it
