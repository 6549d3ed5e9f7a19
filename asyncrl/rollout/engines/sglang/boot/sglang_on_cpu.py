"""These patches let SGLang 1.0.1 start on a plain CPU. They are never installed on a GPU."""

import importlib.machinery
import multiprocessing
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from torch import Tensor


def install() -> None:
    """Patch SGLang in this process so that it starts without a GPU."""
    import torch

    # SGLang imports torchvision even for text. PyPI builds that for CUDA, so beside a CPU torch
    # its operators do not load, and its import then fails on these two unless they are declared.
    if torch.version.cuda is None:
        schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        torch.library.define("torchvision::nms", schema)
        torch.library.define("torchvision::qnms", schema)

    # SGLang imports CPU kernels from sgl_kernel, which has no CPU wheel. Its layers fall back to
    # torch, so the names need only exist.
    kernels = types.ModuleType("sgl_kernel")
    kernels.__spec__ = importlib.machinery.ModuleSpec("sgl_kernel", loader=None)
    vars(kernels)["__getattr__"] = _absent_kernel
    sys.modules["sgl_kernel"] = kernels

    # SGLang spawns its workers for CUDA's sake, and each then imports it all again. On two cores
    # that doubles the time to start.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None

    # SGLang registers its buffer of routed experts with CUDA, unless the device has its own way.
    from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS

    ALLOC_MEMORY_FUNCS["cpu"] = lambda shape, dtype, **_: torch.empty(shape, dtype=dtype)

    # SGLang's seeded sampler needs one of the absent kernels, and a compiler.
    from sglang.srt.layers import sampler

    sampler.multinomial_with_seed = _draw_with_seeds


def _draw_with_seeds(logprobs: "Tensor", seeds: "Tensor", positions: "Tensor") -> "Tensor":
    """Draw each row's token with noise that depends only on its seed and its position."""
    import torch

    tokens = []
    for row, *key in zip(logprobs, seeds.tolist(), positions.tolist(), strict=True):
        generator = torch.Generator().manual_seed(hash(tuple(key)))
        tokens.append(torch.multinomial(row.exp(), 1, generator=generator))
    return torch.stack(tokens)


def _absent_kernel(name: str) -> Callable[..., NoReturn]:
    if not name.endswith("_cpu"):
        raise AttributeError(name)

    def kernel(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"SGLang called sgl_kernel.{name}, which has no CPU build")

    return kernel
