"""This stream holds what a user's advantage function gave, if that was a value for each token."""

from asyncrl.algo.streams import FromScoring, Stream

STREAM = Stream(name="token_advantages", dtype="float32", source=FromScoring())
