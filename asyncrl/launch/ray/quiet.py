"""Ray is imported so that it contacts nothing outside the cluster, and asks peers for a token."""

import os
import secrets
import sys
from pathlib import Path
from typing import Any

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",  # or Ray reports that reporting is off
    # Despite its name, this keeps every Ray process from finding its address by way of a public
    # DNS server's. We give each node its address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or under `uv run`, workers get another environment
}


def write_token(path: Path) -> None:
    """Write a new random token to a new file that only this user can read."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(secrets.token_hex(32))


def import_ray(token: Path | None) -> Any:
    """Import Ray and return it. Without a `token` file of ours, Ray looks for the user's own."""
    os.environ.update(QUIET)
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    if token is not None:
        os.environ.pop("RAY_AUTH_TOKEN", None)  # this variable would win over the token's file
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN_PATH=str(token))
    was_imported = "ray" in sys.modules

    import ray
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    if was_imported:  # Ray has read its settings already, for the user or an earlier run
        ray_constants.ENABLE_RAY_CLUSTER = False
        AuthenticationTokenLoader.instance().reset_cache()
    return ray
