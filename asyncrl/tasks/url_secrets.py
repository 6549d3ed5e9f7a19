"""An error from a service may repeat its URL or its key, so messages hide the secrets in them."""

from collections.abc import Iterable
from urllib.parse import parse_qsl, urlsplit

SHORTEST_SECRET = 4  # Hiding a shorter text would garble the rest of a message.


def hide_secrets(text: str, url: str, keys: Iterable[str]) -> str:
    """Replace the keys, the URL's password and the values in its query with stars."""
    parts = urlsplit(url)
    in_query = [value for _, value in parse_qsl(parts.query)]
    for secret in [*keys, *in_query, parts.password or ""]:
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text
