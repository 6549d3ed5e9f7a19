"""A miniature is a small random model with a real one's heads, experts and kinds of layer."""

import contextlib
import copy
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import logging

from asyncrl.errors import ConfigError
from asyncrl.models.architecture import GENERAL, Architecture, family_of, layers_of
from asyncrl.models.general.build import build, vocabulary_of
from asyncrl.models.general.tensors import own_tensors, views_by_file_name

MOST_PARAMETERS = 500_000_000
MOST_SENSITIVITY = 25
VOCABULARY = 256
INNER_SIZES = r"intermediate_size|ffn_dim|ffn_hidden_size|n_inner|lora_rank"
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


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """On a miniature on the CPU, transformers warns of slow kernels that the run may never use."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


@quietly()
def make_miniature(hf_config: Any, model: Architecture, shrinking: Shrinking) -> Any:
    """Return the smallest copy that transformers can run, in float32 and with eager attention.

    Each architecture has sizes that must fit each other, so several ways to shrink are tried.
    """
    layers, text, problems = layers_of(model), _text_of(hf_config.to_dict()), []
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
        try:
            return _random_model(
                type(hf_config).from_dict(_shrunk(hf_config, model, shrinking, sizes))
            )
        except Exception as error:
            problems.append(f"{type(error).__name__}: {str(error).strip()[:300]}")
    raise ConfigError(
        "model.path: the model cannot be checked against transformers, which fails to run a small "
        f"copy of it. The smallest gave {problems[0]}, and the largest {problems[-1]}."
    )


def save_weights(module: Any, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    tensors = {
        name: x.to(dtype, copy=True).contiguous() if x.is_floating_point() else x.clone()
        for name, x in views_by_file_name(module).items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _text_of(values: dict[str, Any]) -> dict[str, Any]:
    return values.get("text_config") or values


def _is_by_layer(value: Any, model: Architecture) -> bool:
    return isinstance(value, list | tuple) and len(value) == model.layers > 2


def _shrunk(
    hf_config: Any, model: Architecture, shrinking: Shrinking, sizes: dict[str, int]
) -> dict[str, Any]:
    values = copy.deepcopy(hf_config.to_dict())
    text, names = _text_of(values), hf_config.get_text_config().attribute_map
    layers, width = sizes["num_hidden_layers"], sizes["hidden_size"]
    inner = shrinking.alignment * math.lcm(4, shrinking.ranks)
    for key, value in text.items():
        if _is_by_layer(value, model):
            text[key] = value[:layers]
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
            if re.search("token_(id|index)$", key) and isinstance(part.get(key), int | list):
                part[key] = int(torch.tensor(part[key]).flatten()[0]) % sizes["vocab_size"]
    text |= {names.get(key, key): size for key, size in sizes.items()}
    for heads, head_size, expansion, groups in MAMBA_KEYS:
        if heads in text and head_size in text and groups in text:
            inside = int(text.get(expansion, 2) * width)
            own = {
                heads: 4,
                head_size: inside // 4,
                groups: min(text[groups], 2),
                "mamba_d_ssm": inside,
            }
            text |= {key: size for key, size in own.items() if key in text}
    if audio := values.get("audio_config"):
        audio |= {key: 1 for key in ("num_hidden_layers", "num_blocks") if key in audio}
    if vision := values.get("vision_config"):
        less = {"depth": 1, "num_hidden_layers": 1, "out_hidden_size": width}
        less["deepstack_visual_indexes"] = [0][: len(vision.get("deepstack_visual_indexes", ()))]  # type: ignore[assignment]
        vision |= {key: value for key, value in less.items() if key in vision}
    return values


def rebuilt(miniature: Any, dtype: torch.dtype, attention: str) -> Any:
    """Return the same miniature in another dtype, or with another attention."""
    module = build(miniature.config, dtype, "cpu", attention)
    module.load_state_dict(miniature.state_dict())
    return module


@torch.no_grad()
def _random_model(hf_config: Any) -> Any:
    count = sum(x.numel() for x in build(hf_config, torch.float32, "meta", "eager").parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"the copy has {count:,} parameters")
    module = build(hf_config, torch.float32, "cpu", "eager")
    generator = torch.Generator().manual_seed(0)
    for name, tensor in own_tensors(module).items():
        if not tensor.is_floating_point():
            continue
        tensor.normal_(generator=generator)
        if tensor.ndim > 1:
            # Experts get smaller weights, because rounding now and then tips a choice between two.
            tensor.div_(math.sqrt(tensor.shape[-1]) * (2 if ".experts." in name else 1))
        elif name.endswith("A_log"):  # A recurrent state then lasts for many tokens.
            tensor.mul_(0.2).sub_(2)
        else:
            tensor.mul_(0.2).add_(int(not name.endswith("bias")))
    for _ in range(4):
        if _sensitivity_of(module) < MOST_SENSITIVITY:
            break
        # Sharp attention in many layers would blow rounding errors up until they look like faults.
        for name, tensor in module.named_parameters():
            tensor.mul_(0.5 if tensor.ndim == 1 and "norm" in name else 1)
    return module


def _sensitivity_of(module: Any) -> float:
    """Measure by how much more the logits move than the embeddings, when those move slightly."""
    tokens, nudge = torch.arange(3, 19)[None] % vocabulary_of(module), 1e-5
    logits = module(tokens, use_cache=False).logits

    def move(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
        return output * (1 + nudge * torch.arange(output.numel()).cos().view(output.shape))

    with module.get_input_embeddings().register_forward_hook(move):
        return float((module(tokens, use_cache=False).logits - logits).abs().max()) / nudge
