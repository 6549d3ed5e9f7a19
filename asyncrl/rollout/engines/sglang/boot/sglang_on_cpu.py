"""These patches let SGLang 1.0.1 start on a plain CPU. They are never installed on a GPU."""

import importlib
import importlib.machinery
import json
import multiprocessing
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import cpu_kernels  # type: ignore[import-not-found]
import model_modules  # type: ignore[import-not-found]
import torch
from torch import Tensor


def install() -> None:
    """Patch SGLang in this process so that it starts without a GPU."""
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
    cpu_kernels.install()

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


def import_model(folder: str) -> None:
    """Import and patch the code of the model in that folder, before the workers are forked."""
    modules = model_modules.modules_by_architecture()
    config = json.loads(Path(folder, "config.json").read_text(encoding="utf-8"))
    needed = {modules.get(name) for name in config.get("architectures") or [None]}
    if None not in needed:  # SGLang would take seconds to import its hundreds of other models.
        others = set(modules.values()) - needed - {"transformers"}
        os.environ.setdefault("SGLANG_DISABLED_MODEL_ARCHS", ",".join(others))
    importlib.import_module("sglang.srt.models.registry")
    if qwen_experts := sys.modules.get("sglang.srt.models.qwen2_moe"):
        vars(qwen_experts)["fused_gate_sigmoid_mul_add"] = cpu_kernels.add_shared_expert
    if gated_norm := sys.modules.get("sglang.kernels.ops.attention.fla.fused_norm_gate"):
        vars(gated_norm)["rms_norm_gated"] = cpu_kernels.norm_and_gate
    if "sglang.srt.models.deepseek_v2" in sys.modules:
        _patch_latent_attention()


def _patch_latent_attention() -> None:
    from sglang.srt.layers.rotary_embedding import factory
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    # SGLang's factory for a CPU makes only YaRN, and its general factory makes YaRN only on a GPU.
    make_yarn = factory.get_rope_cpu

    def make_rope(*arguments: Any) -> Any:
        is_yarn = (arguments[5] or {}).get("rope_type") == "deepseek_yarn"
        return make_yarn(*arguments) if is_yarn else factory.get_rope(*arguments[:-1])

    factory.get_rope_cpu = make_rope
    # The torch attention reads its keys from the cache, which holds only their latent form.
    absorbed = handlers.AttnForwardMethod.MLA
    handlers.AttentionBackendRegistry.register("torch_native", lambda *_: absorbed)


def _draw_with_seeds(logprobs: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Draw each row's token with noise that depends only on its seed and its position."""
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
