"""This module finds a parameter's Adam state, under any optimizer that Megatron may choose.

Megatron's own loaders expect Transformer Engine's Adam. With torch's, or with the offloading
optimizer, they fail or miscount the steps, so a checkpoint reads and writes the tensors directly.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch import Tensor

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class AdamShard:
    """A shard is the run of a parameter's flattened elements that this rank updates."""

    parameter: Tensor
    start: int
    master: Tensor  # the float32 weights; for a float32 model, the parameter's own memory
    adam: Any

    @property
    def weights(self) -> Tensor:
        """These are the elements as the model has them."""
        return (
            self.parameter.detach()
            .view(-1)[self.start :][: self.master.numel()]
            .view_as(self.master)
        )

    @property
    def state(self) -> dict[str, Tensor]:
        """These are the shard's tensors, by the names that a checkpoint has for them."""
        moments = {name: self.adam.state[self.master][name] for name in MOMENTS}
        has_own_master = self.parameter.dtype != torch.float32
        return moments | ({"param": self.master} if has_own_master else {})


def shares_of(optimizer: Any, policy: torch.nn.Module) -> Iterator[AdamShard]:
    """Yield a shard for each parameter of which this rank updates some elements."""
    for wrapper in optimizer.chained_optimizers:  # experts have an optimizer of their own
        if wrapper.is_stub_optimizer:
            continue
        # The offloading optimizer hands copies of its parameters to one Adam on each side.
        copies = getattr(wrapper.optimizer, "param_to_inner_param", {})
        adams = {
            master: adam
            for adam in getattr(wrapper.optimizer, "sub_optimizers", [wrapper.optimizer])
            for group in adam.param_groups
            for master in group["params"]
        }
        for parameter, start, given in _updated_by(wrapper, policy):
            if (master := copies.get(given, given)) in adams:
                yield AdamShard(parameter, start, master, adams[master])


def create_state(share: AdamShard, steps: int) -> None:
    """Make Adam's state as if after so many steps, for a checkpoint to fill."""
    state = {name: torch.zeros_like(share.master) for name in MOMENTS}
    if isinstance(share.adam, torch.optim.Adam | torch.optim.AdamW):
        state["step"] = share.master.new_full((), steps)
    else:  # Transformer Engine's and Apex's Adam count steps for each group of parameters
        for group in share.adam.param_groups:
            group["step"] = steps
    share.adam.state[share.master] = state


def _updated_by(wrapper: Any, policy: torch.nn.Module) -> Iterator[tuple[Tensor, int, Tensor]]:
    if not isinstance(wrapper, DistributedOptimizer):
        for whole in policy.parameters():
            yield whole, 0, getattr(whole, "main_param", whole)
        return
    # Megatron's own index of a group's parameters overlooks that the float32 ones come first.
    by_dtype = zip(wrapper.model_fp32_groups, wrapper.model_float16_groups, strict=True)
    for (wide, narrow), group in zip(by_dtype, wrapper.optimizer.param_groups, strict=True):
        for parameter, given in zip([*wide, *narrow], group["params"], strict=True):
            yield parameter, wrapper._get_model_param_range_map(parameter)["param"].start, given
