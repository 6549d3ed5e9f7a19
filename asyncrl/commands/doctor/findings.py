"""The doctor's report is a list of findings, which it shows as text and as JSON."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec import Struct

from asyncrl.errors import ConfigError, RunError


class Finding(Struct, frozen=True):
    """A finding is the result of one named check."""

    name: str
    ok: bool
    detail: str  # what was measured, or else the cause and its remedy


def attempt(name: str, check: Callable[[], str]) -> Finding:
    """Run a check and return its finding.

    `check` returns what it found, or raises what is wrong.
    """
    try:
        return Finding(name, True, check())
    except (ConfigError, RunError, OSError) as error:
        return Finding(name, False, str(error))


def across_hosts(found: Iterable[tuple[str, Finding]]) -> list[Finding]:
    """Merge the hosts' findings into one for each check, which names the hosts that failed."""
    by_name: dict[str, dict[str, Finding]] = {}
    for host, finding in sorted(found, key=lambda pair: pair[0]):
        by_name.setdefault(finding.name, {})[host] = finding
    merged = []
    for name, by_host in by_name.items():
        hosts_of: dict[str, list[str]] = {}
        for host, finding in by_host.items():
            if not finding.ok:
                hosts_of.setdefault(finding.detail, []).append(host)
        details = [f"On {', '.join(hosts)}: {detail}" for detail, hosts in hosts_of.items()]
        if not details:
            host, first = next(iter(by_host.items()))
            others = f"All {len(by_host)} nodes pass. On {host}: " if len(by_host) > 1 else ""
            details = [others + first.detail]
        merged.append(Finding(name, not hosts_of, "\n".join(details)))
    return merged


def as_line(finding: Finding) -> str:
    start = f"{'passed' if finding.ok else 'FAILED'}  {finding.name:<17} "
    return start + finding.detail.replace("\n", "\n" + " " * len(start))


def as_report(findings: list[Finding], folder: str) -> dict[str, Any]:
    """Return the JSON object that `doctor --json` prints."""
    ok = all(finding.ok for finding in findings)
    return {"ok": ok, "folder": folder, "checks": msgspec.to_builtins(findings)}


def size_of(count: float) -> str:
    """Write a count of bytes in MiB or GiB."""
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.0f} MiB"
