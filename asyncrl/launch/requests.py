"""Changes to a live run. They travel as files: a login node may share nothing else with it."""

import contextlib
import json
import secrets
import time
from collections.abc import Callable
from typing import Any

from asyncrl.errors import ConfigError, RunError
from asyncrl.records.files import write_atomically
from asyncrl.records.folder import RunFolder


def ask(folder: RunFolder, changes: dict[str, Any], timeout_s: float) -> None:
    """Wait until the run has accepted the changes, and raise if it does not."""
    request = folder.requests / f"{time.time_ns()}-{secrets.token_hex(4)}.json"
    answer = request.with_suffix(".answer")
    try:
        write_atomically(request, json.dumps(changes).encode())
    except OSError as error:
        raise RunError(f"Cannot reach the run, which may still be starting: {error}") from None
    deadline = time.monotonic() + timeout_s
    while not answer.exists():
        if not folder.is_live():
            raise RunError("The run ended before it answered.")
        if time.monotonic() > deadline:
            request.unlink(missing_ok=True)
            raise RunError(f"The run did not answer within {timeout_s:g} s.")
        time.sleep(0.1)
    refusal = answer.read_text()
    answer.unlink()
    if refusal:
        raise ConfigError(refusal)


def answer_all(folder: RunFolder, apply: Callable[[dict[str, Any]], None]) -> None:
    """Apply each waiting request, and answer it with the error that refused it, if any did."""
    for request in sorted(folder.requests.glob("*.json")):
        # The request was withdrawn, or the disk is full and the asker times out.
        with contextlib.suppress(OSError):
            changes, refusal = json.loads(request.read_text()), ""
            request.unlink()
            try:
                apply(changes)
            except ConfigError as error:
                refusal = str(error)
            write_atomically(request.with_suffix(".answer"), refusal.encode())
