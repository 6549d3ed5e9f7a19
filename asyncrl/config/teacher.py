"""These settings say how the teachers of a distillation are served and asked."""

from typing import Any
from urllib.parse import urlsplit

from pydantic import JsonValue

from asyncrl.config.section import Section, setting
from asyncrl.config.sources import entries_in

SERVING = ("replicas", "tensor_parallel", "sglang_args")  # A URL has no use for these settings.


class TeacherSettings(Section):
    replicas: int = setting(
        1,
        "servers",
        "The run starts this many servers of each teacher that is a model, and spreads the groups "
        "over them.",
        ge=1,
    )
    tensor_parallel: int = setting(
        1,
        "ranks",
        "Each of those servers splits its model over this many GPUs of one node. A value above 1 "
        "needs `rollout.engine=sglang`.",
        ge=1,
    )
    sglang_args: dict[str, JsonValue] = setting(
        {},
        "mapping",
        "These options are passed to the teachers' SGLang servers, in place of "
        "`rollout.sglang_args`. The same options are refused.",
    )
    timeout_s: float = setting(
        600.0,
        "seconds",
        "A request to a teacher fails if it takes longer than this, including its time in the "
        "server's queue. A failed request is repeated once.",
        gt=0,
    )
    outage_s: float = setting(
        600.0,
        "seconds",
        "When a teacher returns 408, 429 or 5xx, or loses the connection, the request is repeated "
        "for up to this long. A teacher that the run serves gets `faults.start_s` on top.",
        ge=0,
    )


def is_served(teacher: str) -> bool:
    """Say whether a teacher is a model, which the run serves, and not a URL."""
    return "://" not in teacher


def public_name(teacher: str) -> str:
    """Name a teacher without the parts of its URL that may hold a secret."""
    if is_served(teacher):
        return teacher
    parts = urlsplit(teacher)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def hide_teachers_secrets(settings: dict[str, Any]) -> None:
    """Give each teacher in a dump of the settings its public name."""
    for owner in [settings["algo"], *entries_in(settings["data"])]:
        owner["teacher"] = owner["teacher"] and public_name(owner["teacher"])
