"""The interface through which the queue gets its work. `asyncrl bench` has one of its own."""

from typing import NamedTuple, Protocol

from asyncrl.queue.flaws import Flaw
from asyncrl.queue.order import RowOrder
from asyncrl.trajectory import Prompt, Trajectory
from asyncrl.wire.messages import Sampling


class DrawnPrompt(NamedTuple):
    epoch: int
    prompt: Prompt
    flaw: Flaw | None = None  # what makes the prompt unusable, if anything does
    response: Trajectory | None = None  # In supervised training, the data has the response.


class Workload(Protocol):
    """Says what is sampled for each group, by the group's number and the response's index."""

    order: RowOrder  # The core tells it the weights and the results, and saves its cursor.

    def draw(self, group: int) -> DrawnPrompt:
        """Return the prompt for a new group, or raise `RunError` if the run cannot go on."""

    def sampling_for(self, group: int, index: int) -> Sampling: ...

    def reward_for(self, group: int, index: int, scored: float) -> float:
        """Return the reward to train on, given the one that the reward function gave."""
