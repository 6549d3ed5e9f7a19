"""A miniature is a small random model with a real one's heads, experts and kinds of layer."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import logging

from asyncrl.errors import ConfigError
from asyncrl.models.architecture import GENERAL, Architecture
from asyncrl.models.general.build import build, vocabulary_of
from asyncrl.models.general.tensors import own_tensors, views_by_file_name
from asyncrl.models.shrinking import Shrinking, shrunk_configs

MOST_PARAMETERS = 500_000_000
MOST_SENSITIVITY = 25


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
    """Return the smallest copy that transformers can run, in float32 and with eager attention."""
    problems: list[str] = []
    for values in shrunk_configs(hf_config, model, shrinking):
        # A family's first copy is as small as the run's layout allows, so any size will do.
        limit = MOST_PARAMETERS if problems or model.family == GENERAL else math.inf
        try:
            return _random_model(type(hf_config).from_dict(values), limit)
        except Exception as error:
            problems.append(f"{type(error).__name__}: {str(error).strip()[:300]}")
    raise ConfigError(
        "model.path: the model cannot be checked against transformers, which fails to run a small "
        f"copy of it. The smallest gave {problems[0]}, and the largest {problems[-1]}."
    )


def save_weights(module: Any, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    """Write a miniature's tensors under the names that the learner expects in files."""
    tensors = {
        name: x.to(dtype, copy=True).contiguous() if x.is_floating_point() else x.clone()
        for name, x in views_by_file_name(module).items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def rebuilt(miniature: Any, dtype: torch.dtype, attention: str) -> Any:
    """Return the same miniature in another dtype, or with another attention."""
    module = build(miniature.config, dtype, "cpu", attention)
    module.load_state_dict(miniature.state_dict())
    return module


@torch.no_grad()
def _random_model(hf_config: Any, most_parameters: float) -> Any:
    count = sum(x.numel() for x in build(hf_config, torch.float32, "meta", "eager").parameters())
    if count > most_parameters:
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
