"""SGLang accepts a missing or an unknown tensor without a word, so they are checked here."""

from collections import Counter

from asyncrl.errors import RunError


def check_names(
    version: int, arrived: list[tuple[str, list[int]]], expected: dict[str, tuple[int, ...]]
) -> None:
    counts = Counter(name for name, _ in arrived)
    problems = [f"{name} is missing" for name in expected if name not in counts]
    for name, shape in arrived:
        if name not in expected:
            problems.append(f"{name} is unknown")
        elif counts[name] > 1:
            problems.append(f"{name} came {counts[name]} times")
        elif tuple(shape) != expected[name]:
            problems.append(f"{name} has shape {shape}")
    if problems:
        raise RunError(f"Version {version} is not the model: {problems[0]}.")
