"""The value head takes the place of a language model's output layer in the critic."""

import torch
from torch import Tensor

from asyncrl.learner.logprobs import Targets


class ValueHead(torch.nn.Module):
    """The head starts at 0 in every layout. Each tensor-parallel rank holds it whole."""

    def __init__(self, hidden_size: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1, hidden_size, dtype=dtype))
        self.bias = torch.nn.Parameter(torch.zeros(1, dtype=dtype))

    def forward(self, hidden: Tensor, targets: Targets) -> Tensor:
        """Return one row with the value of the state before each target, in float32."""
        values = torch.nn.functional.linear(hidden.float(), self.weight.float(), self.bias.float())
        return values.index_select(0, targets.rows).T
