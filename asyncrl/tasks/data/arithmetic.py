"""The built-in task asks for the sum of two two-digit numbers."""

import random
from typing import Any

NAME = "arithmetic"
HELD_OUT = 64


def rows(held_out: bool) -> list[dict[str, Any]]:
    """Return the training rows or the held-out ones, which are the same in every run.

    Training sees a held-out pair of numbers in neither order.
    """
    pairs = [(a, b) for a in range(10, 100) for b in range(10, 100)]
    test = random.Random(0).sample(pairs, HELD_OUT)
    hidden = {frozenset(pair) for pair in test}
    chosen = test if held_out else [pair for pair in pairs if frozenset(pair) not in hidden]
    return [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in chosen]
