"""This module scales the loss in float16.

Megatron's own drops a step that overflows, and lets the scales of experts and of the other weights
drift apart. Here there is one scale, and such a step is computed again.
"""

from dataclasses import dataclass

# Low, because what is scaled is a sum over a micro-batch's tokens and not a mean.
FIRST, LOWEST, HIGHEST = 2.0**6, 2.0**-8, 2.0**16
GROWS_AFTER_STEPS = 100


@dataclass
class LossScale:
    """The scale shrinks at an overflow, and grows after many steps without one."""

    value: float = FIRST
    good_steps: int = 0

    def shrink(self) -> bool:
        """Lower the scale, or return False if it is so low that an overflow is not the cause."""
        if self.value <= LOWEST:
            return False
        self.value, self.good_steps = self.value / 4, 0
        return True

    def count_good_step(self) -> None:
        self.good_steps += 1
        if self.good_steps % GROWS_AFTER_STEPS == 0:
            self.value = min(2 * self.value, HIGHEST)
