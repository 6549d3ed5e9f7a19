"""On-policy distillation turns the reverse KL divergence to a teacher into an advantage.

At any state, the gradient of KL(p, teacher) is the mean of (log p - log teacher) times the gradient
of log p, over tokens drawn from p. So the policy gradient with that log-ratio as a negative
advantage minimises the divergence, and the importance weight corrects it for lag as for any other.
"""

from dataclasses import replace

from torch import Tensor

from asyncrl.algo.streams import teacher_logprobs
from asyncrl.algo.tokens import Tokens

TEACHER = teacher_logprobs.STREAM.name


def with_teacher(tokens: Tokens, coefficient: float) -> Tokens:
    """Add the teacher's term to the advantages of the tokens that a teacher has scored."""
    if TEACHER not in tokens.streams:
        return tokens
    gaps = _log_ratios(tokens.logprobs.detach(), tokens)
    return replace(tokens, advantages=tokens.advantages - coefficient * gaps)


def teacher_sums(tokens: Tokens) -> dict[str, Tensor]:
    """Sum the sampler's log-ratios, whose mean estimates its divergence at any lag."""
    if TEACHER not in tokens.streams:
        return {}
    return {
        "kl/teacher": _log_ratios(tokens.sampler_logprobs, tokens).sum(),
        "tokens with a teacher": (~tokens.streams[TEACHER].isnan()).sum(),
    }


def _log_ratios(logprobs: Tensor, tokens: Tokens) -> Tensor:
    teacher = tokens.streams[TEACHER]
    return (logprobs - teacher).masked_fill(teacher.isnan(), 0.0)
