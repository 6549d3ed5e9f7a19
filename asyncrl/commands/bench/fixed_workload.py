"""The queue of a benchmark's run: it fixes lengths and rewards, and ends after some steps."""

import math

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from asyncrl.commands.plan.workload import GroupShape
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

    def __init__(self, data: Workload, shapes: list[GroupShape]) -> None:
        self._data, self._shapes, self.order = data, shapes, data.order

    def draw(self, group: int) -> DrawnPrompt:
        return self._data.draw(group)

    def sampling_for(self, group: int, index: int) -> Sampling:
        length = self._shapes[group % len(self._shapes)].lengths[index]
        return replace(self._data.sampling_for(group, index), max_new_tokens=length, may_stop=False)

    def reward_for(self, group: int, index: int, scored: float) -> float:
        # Responses of a forced length all score 0, and equal rewards would spare the learner its
        # pass. Square roots are used so that no reward equals its group's mean.
        shape = self._shapes[group % len(self._shapes)]
        return shape.has_signal * math.sqrt(index / len(shape.lengths))


def main(role: Role) -> None:
    trial, data = msgspec.convert(role.spec.argument, Trial), DataWorkload(role)
    workload = FixedWorkload(data, trial.shapes) if trial.shapes else data
    serve(role, workload, eval_sets=[], last_step=trial.steps)
