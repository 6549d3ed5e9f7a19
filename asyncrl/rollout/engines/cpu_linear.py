"""These linear layers speed up decoding on a CPU.

A plain product lays its weights out for the CPU's cache at every call, which for a few rows costs
about as much as the arithmetic. oneDNN can do that once for each version. These two operators are
the ones that torch's compiler emits for it.
"""

import torch
from torch import Tensor

USUAL_ROWS = 32


class PackedLinear(torch.nn.Module):
    """This linear layer keeps its weight in the layout that oneDNN multiplies fastest."""

    def __init__(self, bias: Tensor | None) -> None:
        super().__init__()
        self.bias = bias
        self.packed: Tensor | None = None

    def load(self, weight: Tensor) -> None:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.float(), USUAL_ROWS)
        # Copied, because keeping the new tensors would fragment the heap by half a model each time.
        self.packed = packed if self.packed is None else self.packed.copy_(packed)

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(hidden, self.packed, self.bias, "none", [], "")


def pack_linears(model: torch.nn.Module) -> dict[str, PackedLinear]:
    """Replace the linear layers that gain by it, and return them by their weights' names."""
    packed: dict[str, PackedLinear] = {}
    for name, module in list(model.named_modules()):
        if not isinstance(module, torch.nn.Linear) or not torch.backends.mkldnn.is_available():
            continue
        if module.weight.is_cpu and module.weight.dtype == torch.float32:
            packed[f"{name}.weight"] = PackedLinear(module.bias)
            model.set_submodule(name, packed[f"{name}.weight"])
    return packed
