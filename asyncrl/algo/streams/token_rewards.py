"""This stream holds the parts of a response's reward that were given for a turn or a token.

The stream may be missing. Whatever it leaves of the response's reward belongs to the last token.
"""

from asyncrl.algo.streams import FromScoring, Stream
from asyncrl.config.algo import RETURN_ADVANTAGES

STREAM = Stream(
    name="token_rewards",
    dtype="float32",
    source=FromScoring(),
    is_wanted=lambda config: (
        config.algo.method.advantage in RETURN_ADVANTAGES or ".py:" in config.algo.method.advantage
    ),
)
