"""A run's large folders may be links to other disks. Each link's target serves only one run."""

import os
from pathlib import Path

from asyncrl.errors import ConfigError
from asyncrl.records.files import write_atomically

OWNER = ".asyncrl-run"  # lies in a link's target, and holds the path of the run that uses it


def require_target(path: Path) -> None:
    """Raise if this is a link that leads nowhere, as it does while its disk is not mounted."""
    if path.is_symlink() and not path.exists():
        raise ConfigError(
            f"{path} is a link to {path.readlink()}, which is not there. Mount or make that "
            "folder, or remove the link."
        )


def require_unshared(path: Path, former_root: Path | None) -> None:
    """Raise if this is a link to a folder that another run uses.

    A run that was copied or moved gives the place that it came from as `former_root`.
    """
    if not path.is_symlink():
        return
    root, target = path.parent, path.resolve()
    others = [former_root, target.parent]
    if (target / OWNER).exists():
        others.append(Path(os.fsdecode((target / OWNER).read_bytes())))
    for other in filter(None, others):
        is_a_run = os.path.exists(other / "run.json") and not is_same(other, root)
        if is_a_run and is_same(other / path.name, target):
            raise ConfigError(
                f"{path} is a link to {target}, which the run in {other} uses, and each run would "
                "delete the other's files there. Replace the link with a copy of that folder, or "
                "for a new run, with a link to an empty one."
            )


def claim(path: Path) -> None:
    """If this is a link, note in its target which run uses it."""
    if path.is_symlink():
        write_atomically(path / OWNER, os.fsencode(path.parent.resolve()))


def is_same(one: Path, other: Path) -> bool:
    """Return whether both paths exist, and lead to one file or folder."""
    try:
        return one.samefile(other)
    except OSError:
        return False
