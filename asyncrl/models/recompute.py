"""To save memory, the backward pass can run a function again instead of keeping its work."""

from collections.abc import Callable
from typing import Any

from torch.utils.checkpoint import checkpoint


def recomputed(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call a function that draws no random numbers, and keep only its inputs for the gradient."""
    return checkpoint(
        lambda *given: function(*given, **options),
        *arguments,
        use_reentrant=False,
        preserve_rng_state=False,
        determinism_check="none",
    )
