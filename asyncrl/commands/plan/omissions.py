"""This module names the costs of a config that a forecast does not count."""

from asyncrl.commands.plan.costs import Costs
from asyncrl.commands.plan.passes import passes_of
from asyncrl.config import Config

MODEL_REWARDS = ("judge", "compare", "model")


def not_counted(config: Config, costs: Costs) -> list[str]:
    """Return one sentence for each such cost."""
    sentences = []
    if config.distils:
        sentences.append("The teacher's speed is not counted, so it is taken to keep up.")
    names = {term.fn for x in config.tasks() if not x.is_held_out for term in x.reward.terms()}
    sentences += [
        f"The speed of the {name} reward is not counted, so it is taken to keep up."
        for name in MODEL_REWARDS
        if name in names
    ]
    if passes_of(config).when_full and not costs.closing_token_s:
        sentences.append(
            "The policy's passes wait for a full step, which is not counted, because the costs "
            "have no closing_token_s."
        )
    return sentences
