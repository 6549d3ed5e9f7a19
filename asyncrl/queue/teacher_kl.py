"""This module estimates an evaluation's KL divergence from the policy to its teacher."""

import numpy as np

from asyncrl.algo.streams.teacher_logprobs import STREAM
from asyncrl.trajectory import Trajectory


def teacher_kl(responses: list[Trajectory]) -> dict[str, float]:
    """Return the mean log-ratio of the sampled tokens that a teacher scored, if it scored any."""
    total, count = 0.0, 0
    for sequence in [each for response in responses for each in response.sequences]:
        if content := sequence.streams.get(STREAM.name):
            ratios = np.asarray(sequence.logprobs, float) - np.frombuffer(content, STREAM.dtype)
            sampled = ratios[sequence.loss_mask & np.isfinite(ratios)]
            total, count = total + float(sampled.sum()), count + len(sampled)
    return {"kl/teacher": total / count} if count else {}
