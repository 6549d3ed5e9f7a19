"""What Python asks of torch: where a tensor is, and to make or move one."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from tests.emulated_gpu.memory import (
    GPU,
    HOST,
    attention_calls,
    count_wait,
    put,
    put_new,
    side_of,
    tensors_in,
)


class Calls(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        is_method = bool(args) and isinstance(args[0], torch.Tensor)
        on_gpu = is_method and side_of(args[0]) == GPU
        if name == "__get__":
            asked = getattr(function.__self__, "__name__", "")
            if on_gpu and asked == "device":
                return torch.device("cuda", torch.cuda.current_device())
            if on_gpu and asked in ("is_cuda", "is_cpu"):
                return asked == "is_cuda"
            return function(*args)
        if function is torch.device:
            return function(*as_named(args), **kwargs)
        if is_method and name in ("to", "cuda", "cpu"):
            return move(name, *args, **kwargs)
        if is_method and name in ("pin_memory", "record_stream"):
            return args[0].clone() if name == "pin_memory" else None
        if on_gpu and name == "type" and len(args) == 1 and not kwargs:
            return function(*args).replace("torch.", "torch.cuda.")
        if on_gpu and name in ("numpy", "__array__"):
            raise TypeError("Cannot convert a CUDA tensor to numpy.")
        if on_gpu and name == "tolist":
            count_wait()
        if name == "scaled_dot_product_attention":
            attention_calls["plain"] += 1
        return call(function, name, args, kwargs)


def call(function, name, args, kwargs):
    kwargs.pop("pin_memory", None)
    device = kwargs.get("device")
    if device is None and function in _device._device_constructors():
        device = _device.CURRENT_DEVICE  # inside `with torch.device(...)`
    inputs, side = tensors_in(args, kwargs), side_named(device)
    if side:
        kwargs["device"] = "cpu"
    if torch._C._current_graph_task_id() < 0:
        put_new(inputs, HOST)  # outside a backward pass, only buffers and files have no label
    on_gpu = side == GPU or (side is None and any(side_of(x) == GPU for x in inputs))
    result = function(*args, **kwargs)
    if name in ("tensor", "as_tensor", "new_tensor") and not any(result is x for x in inputs):
        if on_gpu:
            count_wait()  # the values are copied from pageable memory
        return put(result, GPU if on_gpu else HOST)
    if side and name.endswith("_like"):
        return put(result, side)
    is_known = on_gpu or side or not inputs
    return put_new(result, GPU if on_gpu else HOST) if is_known else result


def side_named(device):
    if isinstance(device, int) or str(device).startswith("cuda"):
        return GPU
    return HOST if str(device).startswith("cpu") else None


def move(name, tensor, *args, copy=False, **kwargs):
    here, side, non_blocking = side_of(tensor) or HOST, side_named(name), kwargs.get("non_blocking")
    if name == "to":
        if type(kwargs.get("device")) is int:
            kwargs["device"] = "cuda"
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*as_named(args), **kwargs)
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        side = side_named(device) or here
        tensor = tensor.to(dtype or tensor.dtype, copy=copy and side == here)
    return tensor if side == here else Transfer.apply(tensor, side, bool(non_blocking))


def as_named(args):
    """A device may also be given as a GPU's number, or as another tensor to be like."""
    if args and isinstance(args[0], torch.Tensor):
        return ("cuda" if side_of(args[0]) == GPU else "cpu", args[0].dtype, *args[1:])
    return (f"cuda:{args[0]}", *args[1:]) if args and type(args[0]) is int else args


class Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, side, non_blocking):
        ctx.back = HOST if side == GPU else GPU
        return put(torch.empty_like(tensor), side).copy_(tensor, non_blocking)

    @staticmethod
    def backward(ctx, gradient):
        return Transfer.apply(gradient, ctx.back, False), None, None
