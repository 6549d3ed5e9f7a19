"""This module joins a run's LoRA adapter with the adapter from which the run started.

The run's own factors are right only on top of the first adapter, and PEFT loads just one. Placed
side by side, both make one adapter of the summed rank, which is right on the first one's base.
"""

import fnmatch
import json
import re
import shutil
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asyncrl.models.adapter import (
    EMBEDDING_FACTORS,
    LINEAR_FACTORS,
    PREFIX,
    is_in_saved_module,
    read_adapter,
    read_options,
)
from asyncrl.models.export_files import (
    GENERATION_CONFIG,
    TEMPLATE_FILES,
    TOKENIZER_FILES,
    copy_tokenizer,
)
from asyncrl.models.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from asyncrl.models.locate import ModelFolders
from asyncrl.models.tensors import read_stored

if TYPE_CHECKING:
    from torch import Tensor

KEPT_OPTIONS = ("base_model_name_or_path", "revision", "modules_to_save", "bias")
# This expression matches the path of each file that `copy_adapter` may write.
COPIED_FILES = "|".join(
    map(
        fnmatch.translate,
        [ADAPTER_CONFIG, ADAPTER_WEIGHTS, GENERATION_CONFIG, *TOKENIZER_FILES, *TEMPLATE_FILES],
    )
)


def copy_adapter(folders: ModelFolders, target: Path) -> None:
    """Copy the source's adapter, so that it names the base on which it was really used."""
    assert folders.adapter is not None
    base = {"base_model_name_or_path": folders.base_name, "revision": folders.base_revision}
    target.mkdir()
    (target / ADAPTER_CONFIG).write_text(json.dumps(read_options(folders.adapter) | base, indent=2))
    shutil.copyfile(folders.adapter / ADAPTER_WEIGHTS, target / ADAPTER_WEIGHTS)
    if folders.adapter != folders.base:
        copy_own_tokenizer(folders.adapter, target)


def copy_own_tokenizer(adapter: Path, target: Path) -> None:
    """Copy the tokenizer and the stop tokens that an adapter has in the place of its base's."""
    copy_tokenizer(adapter, None, target)
    if (adapter / GENERATION_CONFIG).exists():
        shutil.copyfile(adapter / GENERATION_CONFIG, target / GENERATION_CONFIG)


def stack_adapters(
    first: Path, ours: dict[str, "Tensor"], scale: float
) -> tuple[dict[str, Any], dict[str, "Tensor"]]:
    """Return the options and the tensors of one adapter that does what both do.

    `ours` has PEFT's names. Each scale goes into its B, so every alpha equals its rank.
    """
    import torch

    adapter = read_adapter(first)
    saved = {name: read_stored(stored) for name, stored in adapter.saved.items()}
    pairs = {
        name.removesuffix(".weight"): [(read_stored(x.a), x.scale * read_stored(x.b).float())]
        for name, x in adapter.factors.items()
    }
    for module in sorted({name.removeprefix(PREFIX).rsplit(".", 2)[0] for name in ours}):
        a, b = (ours[f"{PREFIX}{module}.{factor}"].float() for factor in LINEAR_FACTORS)
        weight = f"{module}.weight"
        if is_in_saved_module(weight, adapter.options):  # PEFT puts no factors on such a module.
            saved[weight] = saved[weight].float().addmm(b, a, alpha=scale)
        else:
            pairs.setdefault(module, []).append((a, scale * b))

    tensors, ranks = saved, {}
    for module, factors in pairs.items():
        earlier = adapter.factors.get(f"{module}.weight")
        a_name, b_name = EMBEDDING_FACTORS if earlier and earlier.is_embedding else LINEAR_FACTORS
        tensors[f"{module}.{a_name}"] = torch.cat([a.float() for a, _ in factors])
        tensors[f"{module}.{b_name}"] = torch.cat([b for _, b in factors], dim=1)
        ranks[module] = sum(len(a) for a, _ in factors)
    for name, stored in adapter.overwritten.items():
        module, _, kind = name.rpartition(".")
        if name in adapter.saved:
            name = f"{module}.original_module.{kind}"
        tensors[f"{module}.base_layer.{kind}" if module in pairs else name] = read_stored(stored)
    kept = {key: adapter.options[key] for key in KEPT_OPTIONS if key in adapter.options}
    return kept | _rank_options(ranks), {PREFIX + name: x for name, x in tensors.items()}


def _rank_options(ranks: dict[str, int]) -> dict[str, Any]:
    on_experts = [rank for module, rank in ranks.items() if ".experts." in module]
    # PEFT fuses experts as it loads them, and then knows only `r` as their rank.
    ((usual, _),) = Counter(on_experts or ranks.values()).most_common(1) or [(1, 0)]
    others = {re.escape(module): rank for module, rank in ranks.items() if rank != usual}
    targets = {re.sub(r".*\.experts\.\d+\.", "", module) for module in ranks}
    patterns = {"rank_pattern": others, "alpha_pattern": others}
    return {"r": usual, "lora_alpha": usual, "target_modules": sorted(targets), **patterns}
