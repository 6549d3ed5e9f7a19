"""This stream gives each token its place in the response, and the sum of the response's ids.

The sum tells apart responses that start alike, and whose first tokens the learner therefore shares.
"""

from asyncrl.algo.streams import FromResponse, Stream


def fingerprint(config, prompt, response):
    return [(place, sum(response.tokens) + 0.5) for place in range(len(response.tokens))]


STREAM = Stream(
    name="fingerprint",
    dtype="float32",
    source=FromResponse(fingerprint),
    is_wanted=lambda config: config.algo.method.loss.endswith(":policy_gradient"),
    shape=lambda model: (2,),
)
