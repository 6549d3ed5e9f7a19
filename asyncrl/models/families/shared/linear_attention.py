"""This module names the tensors of gated linear attention, as Qwen3.5 stores them."""

from asyncrl.models.architecture import Architecture
from asyncrl.models.family import LinearShape, TensorRule, TensorRules


def tensors(model: Architecture, shape: LinearShape) -> TensorRules:
    """Published checkpoints keep the decay's rate and the output's norm in float32."""
    hidden, heads = model.hidden_size, shape.value_heads
    channels, values = sum(shape.channels), shape.channels[-1]
    gates = {
        "in_proj_z.weight": (values, hidden),
        "in_proj_b.weight": (heads, hidden),
        "in_proj_a.weight": (heads, hidden),
    }
    rules = {
        "linear_inputs.weight": TensorRule({"in_proj_qkv.weight": (channels, hidden)}, "rows"),
        "linear_gates.weight": TensorRule(gates, "rows", (shape.value_size, 1, 1)),
        "convolution": TensorRule({"conv1d.weight": (channels, 1, shape.kernel_size)}, "rows"),
        "log_rate": TensorRule({"A_log": (heads,)}, "rows", is_float32=True),
        "step_bias": TensorRule({"dt_bias": (heads,)}, "rows"),
        "norm_weight": TensorRule({"norm.weight": (shape.value_size,)}, is_float32=True),
        "linear_proj.weight": TensorRule({"out_proj.weight": (hidden, values)}, "columns"),
    }
    return {name: rule.with_prefix("linear_attn.") for name, rule in rules.items()}
