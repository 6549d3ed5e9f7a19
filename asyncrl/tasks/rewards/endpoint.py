"""An `Endpoint` makes one request to a reward's service, and says what kind of failure it met."""

import contextlib
import math
import time
import urllib.request
from datetime import UTC
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit

import aiohttp

from asyncrl.tasks.url_secrets import hide_secrets

MAX_REPLY_BYTES = 2**24
MAX_QUOTED_CHARACTERS = 500


class RequestFailed(OSError):
    """A request has failed. Unless it is `Unavailable`, waiting would not help."""

    def __init__(self, text: str, status: int | None = None, retry_after_s: float | None = None):
        super().__init__(text)
        self.retry_after_s = retry_after_s
        self.shows_life = status == 429 or retry_after_s is not None


class Unavailable(RequestFailed):
    """The request failed in a way that usually passes: 408, 429, 5xx or a lost connection."""


def open_session(timeout_s: float) -> aiohttp.ClientSession:
    """Open a session without cookies, for requests that may take `timeout_s` in all."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        # A host that takes no connection is away, which is waited out. A slow reply is not.
        timeout=aiohttp.ClientTimeout(sock_connect=timeout_s / 2),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


class Endpoint:
    """An endpoint is a URL to post to. It knows the secrets that no message may show."""

    def __init__(
        self, url: str, keys: list[str], session: aiohttp.ClientSession, may_use_proxy: bool = True
    ) -> None:
        self.url, self._session = url, session
        self._proxy = _proxy_for(url) if may_use_proxy else None
        parts = urlsplit(url)
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._keys = [*keys, urlsplit(self._proxy or "").password or ""]

    async def post(self, body: bytes, headers: dict[str, str]) -> bytes:
        return await self.request("POST", body, headers)

    async def request(self, method: str, body: bytes | None, headers: dict[str, str]) -> bytes:
        """Return the body of a successful reply, or raise `RequestFailed` or `Unavailable`."""
        try:
            # A redirect would take the key to a host that the user did not name.
            async with self._session.request(
                method,
                self.url,
                data=body,
                headers=headers,
                proxy=self._proxy,
                allow_redirects=False,
            ) as reply:
                if reply.status // 100 != 2:
                    raise await self._failure_of(reply)
                return await self._read(reply)
        except aiohttp.ClientError as error:
            cause = self.without_secrets(str(error) or type(error).__name__)
            raise Unavailable(f"Cannot reach {self.name}: {cause}.") from None

    def without_secrets(self, text: str) -> str:
        return hide_secrets(text, self.url, self._keys)

    async def _read(self, reply: aiohttp.ClientResponse) -> bytes:
        body = bytearray()
        async for piece in reply.content.iter_any():
            body += piece
            if len(body) > MAX_REPLY_BYTES:
                raise RequestFailed(
                    f"{self.name} answered with more than {MAX_REPLY_BYTES:,} bytes."
                )
        return bytes(body)

    async def _failure_of(self, reply: aiohttp.ClientResponse) -> RequestFailed:
        said = ""
        with contextlib.suppress(aiohttp.ClientError, RequestFailed):  # the status says enough
            said = self.without_secrets((await self._read(reply)).decode(errors="replace"))
        kind = Unavailable if reply.status in (408, 429) or reply.status >= 500 else RequestFailed
        text = f"{self.name} answered {reply.status}: {said[:MAX_QUOTED_CHARACTERS]!r}."
        return kind(text, reply.status, seconds_to_wait(reply.headers.get("Retry-After", "")))


def seconds_to_wait(retry_after: str) -> float | None:
    """Read a Retry-After header, which holds seconds or a date. A bad one gives None."""
    with contextlib.suppress(ValueError):
        return seconds if 0 <= (seconds := float(retry_after)) < math.inf else None
    with contextlib.suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(retry_after)
        return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())
    return None


def _proxy_for(url: str) -> str | None:
    """Return the proxy that the environment names for a URL.

    aiohttp's `trust_env` would find it too, but would also send the passwords in `~/.netrc`.
    """
    parts = urlsplit(url)
    proxy = urllib.request.getproxies().get(parts.scheme)
    if not proxy or urllib.request.proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
