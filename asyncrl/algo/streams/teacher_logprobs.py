"""This stream holds each token's log-probability under the teacher, at temperature 1."""

import math

from asyncrl.algo.streams import FromScoring, Stream

STREAM = Stream(
    name="teacher_logprobs",
    dtype="float32",
    source=FromScoring(),
    is_wanted=lambda config: config.distils,
    fill=math.nan,  # The response's source has no teacher.
)
