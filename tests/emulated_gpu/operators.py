"""What each operator is given, in backward passes too: CUDA's rules on devices, and its waits."""

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.emulated_gpu.calls import Calls
from tests.emulated_gpu.kernels import CUDA_ONLY
from tests.emulated_gpu.memory import GPU, HOST, count_wait, put_new, side_of, tensors_in

INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
TAKE_BOTH_SIDES = {"copy_", "set_", "_has_compatible_shallow_copy_type"}
# The host needs their result, or the result's size.
WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2"}
CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
gloo_groups = set()  # by name. All the others pose as NCCL's


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.namespace == "te_moe":  # written in Python, which asks tensors for devices
            with Operators(), Calls():
                return operator.redispatch(CPU_KEY, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            sides = {side_of(tensor) for tensor in tensors_in(args, kwargs)}
            if operator.namespace == "c10d":
                check_collective(operator, args, sides)
                return operator(*args, **kwargs)
            name = operator.overloadpacket.__name__
            if GPU in sides:
                check_devices(name, args, kwargs)
                if waits_for_device(name, args, kwargs, sides):
                    count_wait()
                return put_new(CUDA_ONLY.get(operator, operator)(*args, **kwargs), GPU)
            result = operator(*args, **kwargs)
            return put_new(result, HOST) if HOST in sides or name == "lift_fresh" else result


def check_collective(operator, args, sides):
    group = dist.ProcessGroup.unbox(next(x for x in args if isinstance(x, torch.ScriptObject)))
    if HOST in sides and group.group_name not in gloo_groups and "barrier" not in str(operator):
        raise RuntimeError(f"{operator} was given a host tensor in an NCCL group.")


def check_devices(name, args, kwargs):
    if name in TAKE_BOTH_SIDES:
        return
    if name in INDEXING:  # only the indices may be on the host
        args = (args[0], *args[2:])
    if any(side_of(tensor) == HOST and tensor.dim() for tensor in tensors_in(args, kwargs)):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}.")


def waits_for_device(name, args, kwargs, sides):
    if name == "copy_":
        return HOST in sides and not (args[2:] and args[2]) and not kwargs.get("non_blocking")
    if name in INDEXING:
        return any(x.dtype == torch.bool or side_of(x) == HOST for x in tensors_in(args[1]))
    if name == "repeat_interleave":
        return isinstance(args[-1], torch.Tensor) and kwargs.get("output_size") is None
    return name in WAITING or name in ("item", "is_nonzero")
