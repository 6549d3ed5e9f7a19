"""This module counts the passes that the learner makes over a response, and says when they run."""

from typing import NamedTuple

from asyncrl.algo.needs import needs_of
from asyncrl.config import Config


class Passes(NamedTuple):
    """The counts are in forward passes, of which a backward pass is worth two."""

    critic: int  # These run as groups arrive, and have no output layer.
    on_arrival: int
    when_full: int  # These need figures of the whole step, and so wait for its last group.


def passes_of(config: Config) -> Passes:
    """Count the passes of the critic, the reference and the policy."""
    needs, method = needs_of(config), config.algo.method
    training = 3 + (config.learner.megatron_args.get("recompute_granularity") == "full")
    critic, reference = training * needs.has_critic, int(needs.has_reference)
    policy, scoring = training + (method.proximal == "published"), config.algo.correction == "m2po"
    if method.whiten:
        return Passes(critic, reference, policy + scoring)
    if scoring:
        return Passes(critic, reference + scoring, policy)
    return Passes(critic, reference + policy, 0)
