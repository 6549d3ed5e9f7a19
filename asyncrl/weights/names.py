"""SGLang accepts a missing or an unknown tensor without a word, so they are checked here."""

from collections import Counter

from asyncrl.errors import RunError
from asyncrl.models.architecture import Architecture, first_misfit, tensor_shapes


def check_names(version: int, arrived: list[tuple[str, list[int]]], model: Architecture) -> None:
    """Raise `RunError` unless each of the model's tensors arrived once, and no other did."""
    counts = Counter(name for name, _ in arrived)
    problems = [first_misfit(dict(arrived), model)]
    problems += [f"{name} is unknown" for name in sorted(counts.keys() - tensor_shapes(model))]
    problems += [f"{name} came {count} times" for name, count in counts.items() if count > 1]
    if problem := next(filter(None, problems), None):
        raise RunError(f"Version {version} is not the model: {problem}.")
