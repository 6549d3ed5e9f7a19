"""A GPU's fast path is used only if it agrees with the plain path at start-up.

Which kernels work depends on the GPU and on the builds of torch, Triton and Transformer Engine.
"""

import functools
import traceback
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from asyncrl.config import Config
from asyncrl.models.architecture import Architecture
from asyncrl.models.packing.attention import layout_of, packed_attention
from asyncrl.models.packing.pack import Pack, pack

# A trial computes outputs and gradients on a small input, the fast way or else the plain way.
KernelTrial = Callable[[bool], Sequence[Tensor]]
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 2e-2, torch.float16: 5e-3}  # relative, by norm
WARNING = "warning: the fast path "


def try_fast_paths(config: Config, trials: dict[str, KernelTrial]) -> dict[str, str | None]:
    """Return what is wrong with each path that the settings allow, or None if it may be used."""
    if config.run.device != "cuda":
        return {}
    # The plain attention would go to cuDNN, which takes half a second to plan each new length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    allowed = [name for name in trials if name not in config.run.disable_fast_paths]
    return {name: _problem_of(trials[name]) for name in allowed}


def warnings_about(problems: dict[str, str | None], role: str) -> list[str]:
    """Word a warning for each fast path that a role had to turn off."""
    return [
        f"{WARNING}{name} is turned off in {role}, because {problem}. The plain path is slower."
        for name, problem in problems.items()
        if problem
    ]


def small_pack() -> Pack:
    """Pack a shared prompt, responses that part at different places, and a sequence by itself."""
    prompt = list(range(150))  # longer than one of a kernel's blocks
    sequences = [prompt + [1] * 9, prompt + [1] * 4 + [2] * 30, [*prompt, 3], [7] * 21]
    return pack([np.array(sequence) for sequence in sequences])


def random_tensors(dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    """Return random tensors on the GPU, which are the same at every call."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to("cuda", dtype) for shape in shapes]


def with_gradients(
    function: Callable[..., Tensor], dtype: torch.dtype, *shapes: tuple[int, ...]
) -> list[Tensor]:
    """Return the function's output for random inputs of these shapes, and their gradients."""
    inputs = [tensor.requires_grad_() for tensor in random_tensors(dtype, *shapes)]
    output = function(*inputs)
    gradients = torch.autograd.grad(output, inputs, random_tensors(output.dtype, output.shape))
    return [output.detach(), *gradients]


def attention_trial(model: Architecture, dtype: torch.dtype, flash: bool) -> list[Tensor]:
    """Run packed attention forward and backward, with the flash kernel or without it."""
    packed = small_pack()
    layout = layout_of(packed, torch.device("cuda"), flash=flash)
    heads = (model.heads, model.kv_heads, model.kv_heads)
    shapes = [(len(packed.tokens), count, model.head_size) for count in heads]
    return with_gradients(functools.partial(packed_attention, layout=layout), dtype, *shapes)


def _problem_of(trial: KernelTrial) -> str | None:
    expected = trial(False)
    try:
        for found, plain in zip(trial(True), expected, strict=True):
            error = float((found.float() - plain.float()).norm() / plain.float().norm())
            if not error <= TOLERANCES[plain.dtype]:  # a NaN fails too
                return f"it differs from the plain path by {error:.1%}"
    except Exception as error:
        traceback.print_exc()  # the traceback goes into the role's log
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        return f"it failed with {type(error).__name__}: {reason[:300]}"
    return None
