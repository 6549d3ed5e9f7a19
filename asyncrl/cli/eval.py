"""`asyncrl eval` evaluates a model once, with no learner."""

from asyncrl.cli.arguments import Settings, config_from
from asyncrl.errors import RunError
from asyncrl.records.folder import RunFolder


def evaluate(settings: Settings = None) -> None:
    """Evaluate `model.path` on `data.eval`, without training."""
    config = config_from(settings)

    from asyncrl import run

    try:
        folder = RunFolder(run.evaluate(config))
    except KeyboardInterrupt:
        raise RunError("Interrupted.") from None
    print(f"The scores are in {folder.evals}, and the responses in {folder.eval_samples}")
