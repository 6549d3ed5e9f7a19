"""Each module of this package holds one model family, as its `FAMILY`.

The package lists its own modules, so a new family needs nothing but its file. What several families
have in common is in the subpackage `shared`.
"""

import functools
import importlib
import pkgutil

from asyncrl.models.family import Family


def all_families() -> dict[str, Family]:
    """Return the supported families by their `model_type`, in alphabetical order."""
    return _families_in(tuple(__path__))


@functools.cache
def _families_in(folders: tuple[str, ...]) -> dict[str, Family]:
    names = [module.name for module in pkgutil.iter_modules(folders) if not module.ispkg]
    families: dict[str, Family] = {}
    for name in names:
        family = importlib.import_module(f"{__name__}.{name}").FAMILY
        if families.setdefault(family.name, family) is not family:
            raise ValueError(f"Two modules of {__name__} describe the family {family.name}.")
    return dict(sorted(families.items()))
