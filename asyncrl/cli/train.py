"""`asyncrl train` starts or resumes a run."""

import signal
import sys

from asyncrl.cli.arguments import Settings, config_from
from asyncrl.errors import RunError
from asyncrl.launch.signals import STOP_SIGNALS


def train(settings: Settings = None) -> None:
    """Train a model, or resume if `run.dir` holds a checkpoint.

    With no arguments, teach SmolLM2-135M two-digit addition. Ctrl-C, SIGTERM and SIGUSR1 save a
    checkpoint and exit.
    """
    for number in STOP_SIGNALS:  # until the run takes them over, there is nothing to save
        signal.signal(number, lambda *_: sys.exit(0))
    config = config_from(settings)

    from asyncrl.run import run

    try:
        run(config)
    except KeyboardInterrupt:
        raise RunError("Interrupted. A resume goes on from the last whole checkpoint.") from None
