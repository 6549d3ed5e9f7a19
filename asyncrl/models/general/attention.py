"""This module makes transformers' attention and linear attention work on a pack.

A model's forward pass gets the keyword arguments `attend` and `branches`, and hands them on.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.activations import ACT2FN

from asyncrl.models.architecture import PACKED
from asyncrl.models.packing.attention import Layout, packed_attention
from asyncrl.models.packing.recurrent import Branches, causal_convolution, scan
from asyncrl.models.packing.scores import AttentionOptions

# A model may hand these arguments to attention, and they do not change its result.
HARMLESS = {
    *("position_ids", "cache_position", "use_cache", "dropout", "branches", "return_dict"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "logits_to_keep"),
}

# (layer, query, key, value) as [batch, heads, tokens, head size] -> [batch, tokens, heads, size]
Attend = Callable[[int, Tensor, Tensor, Tensor, AttentionOptions], Tensor]


def attend_within(layout: Layout) -> Attend:
    """Return attention over one pack, without a cache."""

    def attend(
        layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        return packed_attention(query, key, value, layout, *options).unsqueeze(0)

    return attend


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    attend: Attend,
    scaling: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    others |= {"attention_mask": attention_mask, "is_causal=False": is_causal is False or None}
    if unknown := [name for name in others.keys() - HARMLESS if others[name] is not None]:
        raise NotImplementedError(f"its attention takes {', '.join(sorted(unknown))}")
    size = value.shape[-1]
    if size < key.shape[-1]:  # The fused kernels and the cache want them equally large.
        value = torch.nn.functional.pad(value, (0, key.shape[-1] - size))
    options = AttentionOptions(scaling, sliding_window, s_aux, softcap)
    return attend(module.layer_idx, query, key, value, options)[..., :size].contiguous(), None


AttentionInterface.register(PACKED, _attention)


def follow_packs_in_linear_attention(module: torch.nn.Module) -> None:
    """Let the model's gated delta layers follow `branches`. Without those they work as before."""
    for name in {type(part).__module__ for part in module.modules()}:
        names = vars(sys.modules[name])
        rule, convolve = names.get("torch_chunk_gated_delta_rule"), names.get("causal_conv1d_fn")
        if rule and convolve and rule.__module__ != __name__:
            names["torch_chunk_gated_delta_rule"] = _delta_rule_on_branches(rule)
            names["causal_conv1d_fn"] = _convolution_on_branches(convolve)


def _convolution_on_branches(usual: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convolve(
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        branches: Branches | None = None,
        **others: Any,
    ) -> Tensor:
        if branches is None:
            return usual(inputs, weight, bias, activation=activation, **others)
        output = causal_convolution(inputs[0].T, weight, branches)
        output = output if bias is None else output + bias
        return (ACT2FN[activation](output) if activation else output).T[None]

    return convolve


def _delta_rule_on_branches(usual: Callable[..., Any]) -> Callable[..., Any]:
    def rule(*inputs: Tensor, branches: Branches | None = None, **options: Any) -> Any:
        if branches is None:
            return usual(*inputs, **options)

        def recurrence(parts: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
            normalizes = options["use_qk_l2norm_in_kernel"]
            return usual(
                *parts[:3],
                g=parts[3],
                beta=parts[4],
                initial_state=state,
                output_final_state=True,
                use_qk_l2norm_in_kernel=normalizes,
            )

        return scan(recurrence, [*inputs, options["g"], options["beta"]], branches), None

    return rule
