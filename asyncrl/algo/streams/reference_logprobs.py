"""This stream holds each token's log-probability under the weights that training started from."""

from asyncrl.algo.streams import FromReferencePass, Stream

STREAM = Stream(
    name="reference_logprobs",
    dtype="float32",
    source=FromReferencePass(lambda logprobs, entropy: logprobs),
    is_wanted=lambda config: config.algo.kl_coef > 0,
)
