"""These linear layers speed up decoding on a CPU.

A plain product lays its weights out for the CPU's cache at every call, which for a few rows costs
about as much as the arithmetic. oneDNN can do that once for each version. These two operators are
the ones that torch's compiler emits for it.
"""

from typing import Any

import torch
from torch import Tensor

from asyncrl.models.general.build import vision_tower

USUAL_ROWS = 32


class PackedLinear(torch.nn.Module):
    """This linear layer keeps its weight in the layout that oneDNN multiplies fastest."""

    def __init__(self, bias: Tensor | None) -> None:
        super().__init__()
        self.bias = bias
        self.weight = torch.empty(0)  # Some models ask their layers' weights for the dtype.
        self.packed: Tensor | None = None

    def load(self, weight: Tensor) -> None:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.float(), USUAL_ROWS)
        # Copied, because keeping the new tensors would fragment the heap by half a model each time.
        self.packed = packed if self.packed is None else self.packed.copy_(packed)

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(hidden, self.packed, self.bias, "none", [], "")


def pack_linears(model: Any, places: dict[str, Tensor]) -> dict[str, PackedLinear]:
    """Replace the linear layers that gain by it, and return them by their weights' names in files.

    `places` has the model's tensors by those names, and loses the ones that are no longer used.
    """
    names = {(x.data_ptr(), x.shape, x.stride()): name for name, x in places.items()}
    embedding, tower = model.get_input_embeddings().weight, vision_tower(model)
    packed: dict[str, PackedLinear] = {}
    # A vision tower multiplies thousands of rows at once, which gains nothing.
    for path, module in list(model.named_modules(memo={tower})):
        if type(module) is not torch.nn.Linear or not torch.backends.mkldnn.is_available():
            continue
        weight = module.weight
        name = names.get((weight.data_ptr(), weight.shape, weight.stride()))
        if name and weight.is_cpu and weight.dtype == torch.float32:
            packed[name] = PackedLinear(module.bias)
            model.set_submodule(path, packed[name])
            if weight is not embedding:
                del places[name]
    return packed
