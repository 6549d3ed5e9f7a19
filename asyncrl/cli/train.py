"""`asyncrl train` starts or resumes a run."""

import sys

from asyncrl.cli.arguments import Settings, config_from
from asyncrl.config.schema import Mode
from asyncrl.errors import RunError
from asyncrl.launch.signals import handle_stop_signals


def train(settings: Settings = None) -> None:
    """Train a model, or resume the run if `run.dir` holds a checkpoint.

    With no arguments, this command runs the quickstart, which teaches SmolLM2-135M two-digit
    addition. Ctrl-C, SIGTERM, SIGHUP and SIGUSR1 make the run save a checkpoint and exit.

    Examples:

        asyncrl train my.yaml run.dir=runs/a learner.lr=3e-6
        asyncrl train runs/a/config.yaml
    """
    train_in_mode(None, settings)


def train_in_mode(mode: Mode | None, settings: list[str] | None) -> None:
    """With no mode, a run's own config goes on in the mode that the run began in."""
    handle_stop_signals(lambda *_: sys.exit(0))  # until the run begins, there is nothing to save
    config = config_from(settings, mode=mode)

    from asyncrl.run import run

    try:
        run(config)
    except KeyboardInterrupt:
        raise RunError("Interrupted. A resume goes on from the last whole checkpoint.") from None
