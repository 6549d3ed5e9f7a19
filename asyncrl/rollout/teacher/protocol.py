"""Every teacher is asked through SGLang's `/generate`, for a prefill that samples nothing.

SGLang lists the tokens from `logprob_start_len` on, and gives the first of them no value. So a
request starts at the prompt's last token. SGLang takes only what comes before that token from its
prefix cache, so a group shares its prompt's prefill and no value is left out.
"""

import hmac
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

import aiohttp
import msgspec
import numpy as np

from asyncrl.tasks.rewards.endpoint import Endpoint, RequestFailed


class PrefillRequest(msgspec.Struct):
    input_ids: list[int]
    logprob_start_len: int
    return_logprob: bool = True
    sampling_params: dict[str, float] = msgspec.field(
        default_factory=lambda: {"max_new_tokens": 0, "temperature": 1.0}
    )


class PrefillValues(msgspec.Struct):
    input_token_logprobs: list[tuple[float | None, Any, Any]]  # a value, an id and a text


class PrefillReply(msgspec.Struct):
    meta_info: PrefillValues

    @classmethod
    def of(cls, logprobs: list[float]) -> "PrefillReply":
        return cls(PrefillValues([(value, None, None) for value in [None, *logprobs]]))


class TeacherApi:
    """This client makes single requests to one server, never through a proxy.

    A password in the URL that comes without a user's name is the server's API key.
    """

    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        self._url, self._session = urlsplit(url), session
        self._headers, self._keys = {"Content-Type": "application/json"}, []
        if self._url.password:
            self._keys = [self._url.password, unquote(self._url.password)]
        if self._url.password and not self._url.username:
            self._headers["Authorization"] = f"Bearer {self._keys[1]}"
            self._url = self._url._replace(netloc=self._url.netloc.rpartition("@")[2])

    async def call(self, path: str, body: Any = None) -> bytes:
        """Post the body as JSON, or without a body get the path. Raise `RequestFailed`."""
        root = self._url.path.rstrip("/").removesuffix("/generate")
        url = self._url._replace(path=root + path).geturl()
        endpoint = Endpoint(url, self._keys, self._session, may_use_proxy=False)
        if body is None:
            return await endpoint.request("GET", None, self._headers)
        return await endpoint.post(msgspec.json.encode(body), self._headers)

    async def logprobs(self, prompt: Sequence[int], tokens: Sequence[int]) -> np.ndarray:
        """Return the log-probability of each of the tokens that follow the prompt."""
        reply = await self.call("/generate", PrefillRequest([*prompt, *tokens], len(prompt) - 1))
        try:
            rows = msgspec.json.decode(reply, type=PrefillReply).meta_info.input_token_logprobs[1:]
        except msgspec.DecodeError as error:
            raise RequestFailed(f"Its reply is not that of SGLang's /generate: {error}.") from None
        if len(rows) != len(tokens):
            raise RequestFailed(f"It gave {len(rows)} values for {len(tokens)} tokens.")
        values = np.array([row[0] for row in rows], np.float32)  # JSON has null in place of NaN.
        if not np.isfinite(values).all():
            raise RequestFailed("It gave a log-probability that is not finite.")
        return values


def key_of(run_key: bytes, role: str) -> str:
    """Each server has an API key of its own, which does not reveal the run's key."""
    return hmac.new(run_key, role.encode(), "sha256").hexdigest()
