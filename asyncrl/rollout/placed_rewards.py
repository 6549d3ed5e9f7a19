"""Rewards that were given for turns or tokens become the stream `token_rewards` here."""

from collections.abc import Sequence

import numpy as np

from asyncrl.algo.needs import needs_of
from asyncrl.algo.streams.token_rewards import STREAM
from asyncrl.config import Config
from asyncrl.rollout.outbox import Outbox
from asyncrl.rollout.running_task import stream_parts
from asyncrl.tasks.rewards.response import Score
from asyncrl.trajectory import Prompt, Trajectory
from asyncrl.wire import messages as m


class RewardPlacer:
    """A placer tells the queue which tokens earned a reward, if the objective wants to know."""

    def __init__(self, config: Config, outbox: Outbox) -> None:
        is_wanted = STREAM in needs_of(config).streams
        self._by_source = [is_wanted and not task.is_held_out for task in config.tasks()]
        self._outbox = outbox

    def is_wanted_for(self, prompt: Prompt) -> bool:
        return self._by_source[prompt.source_number]

    def send(self, task: m.Task, score: Score) -> None:
        """Send a response's placed rewards. This must come before its `Scored`."""
        if self.is_wanted_for(task.prompt):
            self._send(task.lease, task.so_far, score, place=None)

    def send_group(self, group: m.ScoreGroup, scores: Sequence[Score] | None) -> None:
        """Send each response's placed rewards. This must come before the `GroupScored`."""
        if self.is_wanted_for(group.prompt):
            for place, response in enumerate(group.responses):
                self._send(group.lease, response, scores[place] if scores else Score(None), place)

    def _send(self, lease: int, response: Trajectory, score: Score, place: int | None) -> None:
        """Even an empty stream is sent, since it voids what an earlier scoring left behind."""
        for number, values in enumerate(place_rewards(response, score)):
            content = values.astype(STREAM.dtype).tobytes() if values.any() else b""
            for start, part in stream_parts(content):
                self._outbox.send(m.StreamPart(lease, STREAM.name, start, part, number, place))


def place_rewards(response: Trajectory, score: Score) -> list[np.ndarray]:
    """Return, for each sequence, the part of the score that each of its tokens earned."""
    placed = [np.zeros(len(sequence.tokens)) for sequence in response.sequences]
    if score.token_rewards:
        placed[response.last_sequence] += score.token_rewards  # The reward has read this sequence.
    # An episode from an older checkpoint has no ends of turns, and so keeps only its total.
    ends = response.turn_ends or ([(0, len(response.tokens))] if response.turns == 1 else [])
    for (sequence, end), reward in zip(ends, score.turn_rewards or [], strict=False):
        placed[sequence][end - 1] += reward
    return placed
