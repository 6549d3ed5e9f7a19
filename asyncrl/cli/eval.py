"""`asyncrl eval` evaluates a model once, with no learner."""

from asyncrl.cli.arguments import Settings, config_from
from asyncrl.errors import RunError
from asyncrl.records.folder import RunFolder


def evaluate(settings: Settings = None) -> None:
    """Evaluate the model in `model.path` on `data.eval`, without training.

    The `eval` settings say how responses are sampled, and `reward.fn` scores them, unless a set
    has a `reward` section of its own.

    Example:

        asyncrl eval my.yaml model.path=runs/a/model data.eval=test.jsonl
    """
    config = config_from(settings)

    from asyncrl import run

    try:
        folder = RunFolder(run.evaluate(config))
    except KeyboardInterrupt:
        raise RunError("Interrupted.") from None
    print(f"The scores are in {folder.evals}, and the responses in {folder.eval_samples}")
