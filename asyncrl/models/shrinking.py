"""This module shrinks a model's config, and keeps its heads, its experts and its kinds of layer."""

import copy
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from asyncrl.models.architecture import GENERAL, Architecture, family_of, layers_of
from asyncrl.models.config_file import text_part

VOCABULARY = 256
INNER_SIZES = r"intermediate_size|ffn_dim|ffn_hidden_size|n_inner|lora_rank"
OTHER_WIDTHS = ("attention_hidden_size", "embedding_dim")
STATE_SIZES = r"chunk_size|state_size|d_state"
# A Mamba layer's heads must add up to a multiple of the width. Models name them in these ways.
MAMBA_KEYS = (
    ("mamba_n_heads", "mamba_d_head", "mamba_expand", "mamba_n_groups"),
    ("mamba_num_heads", "mamba_head_dim", "expand", "n_groups"),
    ("num_heads", "head_dim", "expand", "n_groups"),
)
# These limits are lowered, so that a few tokens show whether they are honoured.
REACHES = r"^(sliding_window|(sliding_)?window_size|attention_chunk_size|floor_scale|index_topk)$"
CAPS = r"softcap|soft_cap"
REACH, CAP = 8, 2.0


@dataclass(frozen=True)
class Shrinking:
    """This record says what a miniature must keep of its model."""

    layers: int = 2  # It has at least so many layers, and one of every kind.
    ranks: int = 1  # Tensor parallelism over so many ranks can split it.
    alignment: int = 8  # Its sizes are multiples of this.
    keeps_vocabulary: bool = False


def shrunk_configs(
    hf_config: Any, model: Architecture, shrinking: Shrinking
) -> Iterator[dict[str, Any]]:
    """Yield the values of smaller configs, the smallest first.

    Each architecture has sizes that must fit each other, so some of these will not work.
    """
    layers, text = layers_of(model), text_part(hf_config.to_dict())
    by_layer = [x for x in text.values() if _is_by_layer(x, model)]
    # A list of the layers' own numbers tells no kinds apart.
    by_layer = [x for x in by_layer if len(set(map(str, x))) < len(x)]
    kinds = [each.index(kind) + 1 for each in (layers, *by_layer) for kind in each]
    depth = min(model.layers, max(shrinking.layers, *kinds))
    # Each attempt has a width and a number of heads.
    attempts = [(16 * model.heads, model.heads), (64 * model.heads, model.heads)]
    if model.family != GENERAL or any(text.get(key) for key in ("head_dim", "qk_nope_head_dim")):
        # The heads keep their size in a narrower model.
        attempts.insert(0, (math.lcm(model.heads, max(32, shrinking.alignment)), model.heads))
    if model.family == GENERAL:  # Its rope may need heads of their full size, so take fewer.
        attempts.append((2 * shrinking.ranks * model.head_size, 2 * shrinking.ranks))
    attempts.append((model.hidden_size, model.heads))
    for (width, heads), count in itertools.product(attempts, dict.fromkeys((depth, model.layers))):
        sizes = {"num_hidden_layers": count, "hidden_size": min(width, model.hidden_size)}
        if heads != model.heads:
            sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads // 2}
        yield _shrunk(hf_config, model, shrinking, sizes)


def _is_by_layer(value: Any, model: Architecture) -> bool:
    return isinstance(value, list | tuple) and len(value) == model.layers > 2


def _shrunk(
    hf_config: Any, model: Architecture, shrinking: Shrinking, sizes: dict[str, int]
) -> dict[str, Any]:
    values = copy.deepcopy(hf_config.to_dict())
    text, names = text_part(values), hf_config.get_text_config().attribute_map
    layers, width = sizes["num_hidden_layers"], sizes["hidden_size"]
    inner = shrinking.alignment * math.lcm(4, shrinking.ranks)
    for key, value in text.items():
        if _is_by_layer(value, model):
            text[key] = value[:layers]
        elif key == "per_layer_config" and value:
            text[key] = {index: own for index, own in value.items() if int(index) < layers}
        elif key in OTHER_WIDTHS and value:
            text[key] = value * width // model.hidden_size
        elif isinstance(value, bool) or not isinstance(value, int | float):
            continue
        elif re.search(INNER_SIZES, key) or key in family_of(model).mlp_size_keys:
            text[key] = min(value, inner)
        elif model.family == GENERAL and re.search(REACHES, key):
            text[key] = min(value, REACH)
        elif model.family == GENERAL and re.search(STATE_SIZES, key):
            text[key] = min(value, 16)
        elif re.search(CAPS, key):
            text[key] = min(value, CAP)
    if model.family != GENERAL:
        text.setdefault("head_dim", model.head_size)
    if not shrinking.keeps_vocabulary:
        sizes["vocab_size"] = min(model.vocab_size, VOCABULARY)
        sizes |= {key: sizes["vocab_size"] for key in text if key.startswith("vocab_size_")}
        for part, key in itertools.product((values, text), {*values, *text}):
            if re.search("token_(id|index)$", key) and (token := part.get(key)):
                part[key] = (token[0] if isinstance(token, list) else token) % sizes["vocab_size"]
    text |= {names.get(key, key): size for key, size in sizes.items()}
    _fit_mamba_layers(text, width)
    _shrink_towers(values, width)
    return values


def _fit_mamba_layers(text: dict[str, Any], width: int) -> None:
    for heads, head_size, expansion, groups in MAMBA_KEYS:
        if heads in text and head_size in text and groups in text:
            inside = int(text.get(expansion, 2) * width)
            own = {heads: 4, head_size: inside // 4, groups: min(text[groups], 2)}
            _replace_present(text, own | {"mamba_d_ssm": inside})


def _shrink_towers(values: dict[str, Any], width: int) -> None:
    """Leave one layer to the towers for vision and audio."""
    for tower in filter(None, map(values.get, ("vision_config", "audio_config"))):
        depths = dict.fromkeys(("depth", "num_hidden_layers", "num_blocks"), 1)
        _replace_present(tower, depths | {"out_hidden_size": width})
        if tower.get("deepstack_visual_indexes"):
            tower["deepstack_visual_indexes"] = [0]


def _replace_present(values: dict[str, Any], changes: dict[str, int]) -> None:
    values |= {key: value for key, value in changes.items() if key in values}
