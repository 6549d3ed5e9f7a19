"""`asyncrl sft` starts or resumes a supervised run."""

from asyncrl.cli.arguments import Settings
from asyncrl.cli.train import train_in_mode
from asyncrl.config.schema import Mode


def sft(settings: Settings = None) -> None:
    """Train a model on the assistant's turns in `data.train`, or resume such a run.

    The data holds chats, or prompts and responses. No replica starts. The config may be one for
    `asyncrl train`, and the command names the settings that it does not use.

    Examples:

        asyncrl sft examples/sft.yaml run.dir=runs/sft
        asyncrl check --sft examples/sft.yaml
    """
    train_in_mode(Mode.SUPERVISED, settings)
