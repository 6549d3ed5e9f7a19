"""This module reads a LoRA adapter in PEFT's format, and refuses what cannot be merged."""

import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from asyncrl.errors import ConfigError
from asyncrl.models.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, StoredTensor, stored_tensors

PREFIX = "base_model.model."
LINEAR_FACTORS = ("lora_A.weight", "lora_B.weight")
EMBEDDING_FACTORS = ("lora_embedding_A", "lora_embedding_B")

# Any other option is refused when it is set, because PEFT keeps adding variants of LoRA.
KNOWN_OPTIONS = {
    # asyncrl applies these options.
    *("base_model_name_or_path", "revision", "peft_type", "r", "lora_alpha", "use_rslora"),
    *("rank_pattern", "alpha_pattern", "modules_to_save", "bias", "ensure_weight_tying"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    # These options do not change what a trained adapter computes.
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout"),
    *("megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
}
# The other ways to initialise an adapter, such as PiSSA, also change the base's weights.
PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class LoraFactors:
    """A weight changes by `scale * b @ a`, and an embedding by the transpose of that."""

    a: StoredTensor
    b: StoredTensor
    scale: float
    is_embedding: bool

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.b.shape[0], self.a.shape[1]
        return (columns, rows) if self.is_embedding else (rows, columns)


@dataclass(frozen=True)
class PeftAdapter:
    """This record holds an adapter's tensors, by the name of the model's tensor that they change.

    An `overwritten` tensor takes the place of the base's, also in a module that is tied to it.
    A `saved` one belongs to a module of `modules_to_save`, and so to that module alone.
    """

    folder: Path
    options: dict[str, Any]
    factors: dict[str, LoraFactors] = field(default_factory=dict)
    overwritten: dict[str, StoredTensor] = field(default_factory=dict)
    saved: dict[str, StoredTensor] = field(default_factory=dict)


def read_options(folder: Path) -> dict[str, Any]:
    """Read adapter_config.json, and raise `ConfigError` unless it describes plain LoRA."""
    try:
        options = dict(json.loads((folder / ADAPTER_CONFIG).read_text()))
    except (OSError, ValueError, TypeError) as error:
        raise refusal(folder, f"has an {ADAPTER_CONFIG} that cannot be read: {error}") from None
    if options.get("peft_type") != "LORA":
        raise refusal(folder, f"has the peft_type {options.get('peft_type')}, and not LORA")
    for key, value in options.items():
        is_plain = value in PLAIN_INITIALISATIONS if key == "init_lora_weights" else not value
        if key not in KNOWN_OPTIONS and not is_plain:
            raise _unsupported(folder, f"{key}={json.dumps(value)}")
    return options


def read_adapter(folder: Path) -> PeftAdapter:
    """Sort the adapter's tensors by what they do, and refuse one that PEFT would leave unused."""
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise refusal(folder, f"has no {ADAPTER_WEIGHTS}, which is the only format that is read")
    adapter = PeftAdapter(folder, read_options(folder))
    tensors = {x.name.removeprefix(PREFIX): x for x in stored_tensors([folder / ADAPTER_WEIGHTS])}
    for a, b in (LINEAR_FACTORS, EMBEDDING_FACTORS):
        for module in [name.removesuffix(f".{a}") for name in tensors if name.endswith(f".{a}")]:
            if f"{module}.{b}" in tensors and _is_targeted(module, adapter.options):
                pair = tensors.pop(f"{module}.{a}"), tensors.pop(f"{module}.{b}")
                scale = _scale_of(module, *pair, adapter.options)
                adapter.factors[f"{module}.weight"] = LoraFactors(*pair, scale, "embedding" in a)
    for name, stored in tensors.items():
        plain = re.sub(r"\.(base_layer|original_module|modules_to_save)\.", ".", name)
        has_factors = f"{plain.rpartition('.')[0]}.weight" in adapter.factors
        if ".lora_" in name or has_factors != (".base_layer." in name):
            raise refusal(folder, f"has {stored.name}, for which its config makes no place")
        is_saved = is_in_saved_module(plain, adapter.options) and ".original_module." not in name
        (adapter.saved if is_saved else adapter.overwritten)[plain] = stored
    return adapter


def fingerprint(folder: Path) -> str:
    """Hash all of the adapter's tensors and how they apply, but not where its base lies."""
    adapter, digest = read_adapter(folder), xxhash.xxh3_64()
    scales = {name: factors.scale for name, factors in adapter.factors.items()}
    digest.update(json.dumps([scales, sorted(adapter.saved)], sort_keys=True).encode())
    with (folder / ADAPTER_WEIGHTS).open("rb") as file:
        while block := file.read(2**24):
            digest.update(block)
    return digest.hexdigest()


def is_in_saved_module(name: str, options: dict[str, Any]) -> bool:
    """Say whether the tensor of this name lies in one of the adapter's `modules_to_save`."""
    return any(f"{module}." in name for module in options.get("modules_to_save") or [])


def refusal(folder: Path, problem: str) -> ConfigError:
    return ConfigError(f"model.path: the adapter in {folder} {problem}.")


def _unsupported(folder: Path, feature: str) -> ConfigError:
    advice = "Merge it with PEFT's merge_and_unload, and name the merged model"
    return refusal(folder, f"uses {feature}, which is not supported. {advice}")


def _is_targeted(module: str, options: dict[str, Any]) -> bool:
    def is_among(key: str) -> bool:
        names = options.get(key) or []
        if isinstance(names, str):
            return names == "all-linear" or re.fullmatch(names, module) is not None
        return any(f".{module}".endswith(f".{name}") for name in names)

    if is_among("exclude_modules") or is_in_saved_module(f"{module}.weight", options):
        return False
    layers, targets = options.get("layers_to_transform"), options.get("target_modules")
    if layers not in (None, []) and isinstance(targets, list) and module not in targets:
        index = re.search(r"\.(\d+)\.", module)
        if not index or int(index[1]) not in (layers if isinstance(layers, list) else [layers]):
            return False
    follows_embedding = module == "lm_head" and bool(options.get("ensure_weight_tying"))
    return targets is None or follows_embedding or is_among("target_modules")


def _scale_of(module: str, a: StoredTensor, b: StoredTensor, options: dict[str, Any]) -> float:
    def value_of(patterns: str, default: str) -> Any:
        for pattern, value in (options.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return options.get(default, 8)  # That is PEFT's default for both rank and alpha.

    rank, alpha = value_of("rank_pattern", "r"), value_of("alpha_pattern", "lora_alpha")
    if a.shape[:-1] != (rank,) or b.shape[1:] != (rank,):
        shapes = f"factors of shapes {a.shape} and {b.shape} for {module}"
        raise refusal(a.file.parent, f"has {shapes}, where its config gives the rank {rank}")
    scale = alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)
    # PEFT now fuses experts as it loads them, and so scales these otherwise than it trained them.
    if ".experts." in module and scale != options.get("lora_alpha", 8) / options.get("r", 8):
        raise _unsupported(a.file.parent, "use_rslora, rank_pattern or alpha_pattern on experts")
    return scale
