"""Installs the emulated GPU in this process: `torch.cuda`, NCCL over gloo, and the two modes."""

import contextlib
import os
import sys
import threading
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from tests.emulated_gpu import GPUS, WITH_ENGINE
from tests.emulated_gpu.calls import Calls
from tests.emulated_gpu.memory import count_wait
from tests.emulated_gpu.operators import Operators, gloo_groups

PROPERTIES = SimpleNamespace(  # an H100's, since libraries choose their code by them
    name="emulated GPU",
    major=9,
    minor=0,
    multi_processor_count=132,
    total_memory=80 * 2**30,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
)


def install():
    install_cuda()
    install_nccl()
    install_modes()
    if os.environ.get(WITH_ENGINE):
        from tests.emulated_gpu import transformer_engine

        transformer_engine.install()


class Stream(contextlib.nullcontext):
    """Or an event. All work is done by the time that it is asked for."""

    device_index = cuda_stream = 0

    def __init__(self, *args, **kwargs):
        super().__init__()

    def synchronize(self):
        count_wait()

    def __getattr__(self, name):
        return lambda *args, **kwargs: self


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)


def device_count():
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return int(os.environ[GPUS]) if named is None else len(named.split(",")) * bool(named)


def install_cuda():
    current = SimpleNamespace(index=0)

    def set_device(device):
        current.index = getattr(device, "index", device)
        if current.index >= device_count():
            raise RuntimeError("CUDA error: invalid device ordinal")

    def is_available():
        # These would go on to call CUDA's driver themselves.
        caller = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        return caller not in ("torch", "triton", "transformers") and device_count() > 0

    cuda = {
        "is_available": is_available,
        "device_count": device_count,
        "current_device": lambda: current.index,
        "set_device": set_device,
        "synchronize": lambda *_: count_wait(),
        "get_device_properties": lambda *_: PROPERTIES,
        "is_current_stream_capturing": lambda: False,
        "_lazy_init": lambda: None,
        "manual_seed": torch.default_generator.manual_seed,
        "get_rng_state": lambda *_, **__: torch.get_rng_state(),
        "default_generators": (torch.default_generator,) * 8,
    }
    streams = ("Stream", "Event", "stream", "current_stream", "default_stream")
    vars(torch.cuda).update(cuda | dict.fromkeys(streams, Stream))
    torch.cuda.random.get_rng_state = cuda["get_rng_state"]
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: None
    torch.cuda._lazy_call = lambda work, **_: None  # random states, which no layer here draws from
    torch.Generator = Generator


def install_nccl():
    init, new_group = dist.init_process_group, dist.new_group

    def init_over_gloo(backend, *args, **kwargs):
        init("gloo", *args, **kwargs)
        if backend == "gloo":
            gloo_groups.add(dist.group.WORLD.group_name)

    def new_group_over_gloo(*args, **kwargs):
        group = new_group(*args, **kwargs)
        is_gloo = kwargs.get("backend") == "gloo" or dist.group.WORLD.group_name in gloo_groups
        if is_gloo and isinstance(group, dist.ProcessGroup):
            gloo_groups.add(group.group_name)
        return group

    def device_for_objects(group=None):
        return "cpu" if (group or dist.group.WORLD).group_name in gloo_groups else "cuda"

    dist.init_process_group, dist.new_group = init_over_gloo, new_group_over_gloo
    dist.distributed_c10d._get_object_coll_device = device_for_objects


def install_modes():
    """Modes belong to a thread, and torch leaves `Calls` while a backward pass runs."""
    run_thread, run_backward = (
        threading.Thread._bootstrap_inner,
        torch.autograd._engine_run_backward,
    )

    def in_thread(thread):
        with Calls(), Operators():
            run_thread(thread)

    def in_backward(*args, **kwargs):
        with Calls():
            return run_backward(*args, **kwargs)

    threading.Thread._bootstrap_inner = in_thread
    torch.autograd._engine_run_backward = in_backward
    Calls().__enter__()
    Operators().__enter__()

    from torch.nn.attention.bias import CausalBias

    def new_bias(cls, *_):  # a tensor's subclass cannot be made under a dispatch mode
        with _disable_current_modes():
            return torch.Tensor.__new__(cls)

    CausalBias.__new__ = staticmethod(new_bias)
