"""This module lets Megatron-Core run on a CPU over gloo. It is never installed on a GPU.

Megatron's modules get a private copy of the `torch` namespace in which CUDA means CPU. Patching
torch's factories for everyone would break `with torch.device("meta")`, and with that the loading
of transformers models, without any error.
"""

import contextlib
import functools
import importlib
import importlib.util
import sys
import types
import unittest.mock
from collections.abc import Callable
from typing import Any

import torch

CPU = torch.device("cpu")

# Only modules that are already imported get the private namespace.
MODULES = (
    "megatron.core.models.gpt.gpt_layer_specs",
    "megatron.core.optimizer",
)


@functools.cache
def install() -> None:
    """Patch Megatron for the CPU. Call this before anything else imports Megatron."""
    _stand_in_for_triton()
    # Megatron takes Transformer Engine's Adam wherever that imports, and it runs only on a GPU.
    sys.modules["transformer_engine"] = None  # type: ignore[assignment]
    # Megatron's fused operations are torch.compile'd, and just importing the compiler is slow.
    with unittest.mock.patch.object(torch, "compile", _uncompiled):
        for name in MODULES:
            importlib.import_module(name)
    vars(sys.modules["megatron.core.jit"])["jit_fuser"] = _uncompiled
    private_torch = _private_torch()
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core") and vars(module).get("torch") is torch:
            vars(module)["torch"] = private_torch

    # Activation recompute saves and restores the random state through these two.
    random = vars(sys.modules["megatron.core.tensor_parallel.random"])
    random["_get_cuda_rng_state"] = private_torch.cuda.get_rng_state
    random["_set_cuda_rng_state"] = lambda state, *args, **kwargs: torch.set_rng_state(state)
    # The sizes of the experts' exchange become numbers only on their way from a GPU.
    dispatcher = vars(sys.modules["megatron.core.transformer.moe.token_dispatcher"])
    dispatcher["maybe_move_tensor_to_cpu"] = _as_on_host
    _patch_tensor_methods()


def _uncompiled(function: Any = None, **_: Any) -> Any:
    return function or _uncompiled


def _as_on_host(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _stand_in_for_triton() -> None:
    # From 0.19, one file of MoE kernels imports triton unguarded, and a CPU torch comes without.
    if importlib.util.find_spec("triton") is None:
        module = types.ModuleType("megatron.core.transformer.moe.ops.paged_stash")
        constants = ["GLOBAL_BLOCK_SIZE", "GLOBAL_MAX_BLOCKS"]
        kernels = ["paged_stash_copy_kernel", "paged_stash_pop_kernel"]
        vars(module).update(dict.fromkeys(constants + kernels))
        sys.modules[module.__name__] = module


def _private_torch() -> types.ModuleType:
    cuda = _variant(
        torch.cuda,
        current_device=lambda: CPU,  # Megatron puts gradient and pipeline buffers there
        synchronize=lambda *args: None,  # called after each pipeline transfer
        Stream=_Stream,  # gradient buckets reduce on a stream of their own
        current_stream=_Stream,
        stream=lambda stream: contextlib.nullcontext(),
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.default_generator.manual_seed,  # seeds the tensor-parallel random state
        get_rng_state=lambda *args, **kwargs: torch.get_rng_state(),
    )
    # Schedules and optimizers make their counters with device="cuda".
    factories = {name: _on_cpu(getattr(torch, name)) for name in ("tensor", "zeros", "ones")}
    return _variant(torch, cuda=cuda, **factories)


def _patch_tensor_methods() -> None:
    """A method cannot be private to a module, so these two change for the whole process."""
    real_type = torch.Tensor.type

    def type_for_caller(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # The optimizers compare this with strings such as "torch.cuda.FloatTensor".
        result = real_type(self, *args, **kwargs)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if isinstance(result, str) and caller.startswith("megatron."):
            return result.replace("torch.", "torch.cuda.", 1)
        return result

    def stay_on_cpu(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self  # tied embeddings are moved to the GPU before two stages compare them

    torch.Tensor.type = type_for_caller  # type: ignore[method-assign, assignment]
    torch.Tensor.cuda = stay_on_cpu  # type: ignore[method-assign, assignment]


def _variant(module: types.ModuleType, **changes: Any) -> types.ModuleType:
    variant = types.ModuleType(module.__name__)
    vars(variant).update(vars(module) | changes)
    return variant


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = CPU
        return factory(*args, **kwargs)

    return make


class _Stream:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def wait_stream(self, other: "_Stream") -> None:
        pass

    def record_event(self) -> "_Stream":
        return self  # all that is done with an event is to wait for it

    def synchronize(self) -> None:
        pass
