"""The queue of a benchmark's run: it fixes lengths and rewards, and ends after some steps."""

import math

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from asyncrl.commands.plan.workload import GroupShape
from asyncrl.config import Config
from asyncrl.queue.prompts import DataWorkload
from asyncrl.queue.server import serve
from asyncrl.queue.workload import DrawnPrompt, Workload
from asyncrl.role import Role
from asyncrl.wire.messages import Sampling


class Trial(Struct, frozen=True):
    """A run that is only measured. It ends after these steps, and saves no checkpoint."""

    steps: int
    shapes: list[GroupShape]  # if it is empty, lengths and rewards are the model's own


class FixedWorkload:
    """Group n has the nth shape's lengths, and the shapes start over when they run out."""

    def __init__(self, data: Workload, shapes: list[GroupShape], config: Config) -> None:
        self._data, self._shapes, self.order = data, shapes, data.order
        self._in_pairs = config.algo.loss_needs.pairs
        self._has_baseline = config.algo.method.advantage == "remax"

    def draw(self, group: int) -> DrawnPrompt:
        return self._data.draw(group)

    def sampling_for(self, group: int, index: int) -> Sampling:
        length = self._shapes[group % len(self._shapes)].length_of(index)
        return replace(self._data.sampling_for(group, index), max_new_tokens=length, may_stop=False)

    def reward_for(self, group: int, index: int, scored: float) -> float:
        shape = self._shapes[group % len(self._shapes)]
        if self._in_pairs or self._has_baseline:
            # A reward in the middle is in no pair, and is that of ReMax's greedy response.
            return index % 2 if index < shape.passed(self._in_pairs) else 0.5
        # Responses of a forced length all score 0, and equal rewards would spare the learner its
        # pass. Square roots are used so that no reward equals its group's mean.
        return shape.has_signal * math.sqrt(index / len(shape.lengths))


def main(role: Role) -> None:
    trial, data = msgspec.convert(role.spec.argument, Trial), DataWorkload(role)
    workload = FixedWorkload(data, trial.shapes, role.config) if trial.shapes else data
    serve(role, workload, eval_sets=[], last_step=trial.steps)
