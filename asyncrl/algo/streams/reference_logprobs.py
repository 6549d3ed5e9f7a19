"""This stream holds each token's log-probability under the reference model."""

from asyncrl.algo.streams import FromReferencePass, Stream

STREAM = Stream(
    name="reference_logprobs",
    dtype="float32",
    source=FromReferencePass(lambda logprobs, entropy: logprobs),
    is_wanted=lambda config: config.algo.uses_reference,
)
