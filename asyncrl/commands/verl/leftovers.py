"""This module sorts the overrides that were not carried over by whether they change learning."""

from asyncrl.commands.verl.conversion import Conversion
from asyncrl.commands.verl.keys import FEATURES, HARMLESS, LABELS, NO_LOSS, OFF_WHEN_NULL, SWITCHES
from asyncrl.commands.verl.overrides import Overrides, matches
from asyncrl.commands.verl.unknown import UNKNOWN, as_written, variables_to_set


def sort_leftovers(given: Overrides, result: Conversion) -> None:
    """Mark the config for each key that is left, unless it is known not to change learning."""
    _remove_unused(given)
    by_feature: dict[str | None, list[str]] = {}
    unresolved: dict[tuple[str, ...], list[str]] = {}
    for key, text in given.left.items():
        written = given.cite(key, text)
        if matches(key, *LABELS) or (matches(key, *HARMLESS) and not given.is_missed(key)):
            result.harmless.append(written)
        elif UNKNOWN in text:
            unresolved.setdefault(tuple(variables_to_set(text)), []).append(written)
        elif key in given.expected:
            result.mark(f"{written} was not converted, because it is not {given.expected[key]}.")
        else:
            feature = next((what for name, what in FEATURES.items() if matches(key, name)), None)
            by_feature.setdefault(feature, []).append(written)
    for feature, overrides in sorted(by_feature.items(), key=lambda pair: pair[0] is None):
        if feature:
            result.mark(f"asyncrl does not have {feature}.", overrides)
        else:
            result.mark("The importer does not know whether these change learning.", overrides)
    for names, overrides in unresolved.items():
        result.mark(
            f"The value of {', '.join(overrides)} could not be resolved, so this config has a "
            f"default in its place. {_remedy(list(names))}"
        )
    for word in given.unread:
        result.mark(
            f"The script's `{as_written(word)}` could not be read, and may hold more settings. "
            f"{_remedy(variables_to_set(word))}"
        )
    result.idle += given.idle


def _remove_unused(given: Overrides) -> None:
    for switch, keys in SWITCHES.items():
        if not given.peek(switch) and not given.is_unknown(switch):
            given.take(switch)
            given.ignore(keys)
    for key in list(given.left):
        for pattern, values in NO_LOSS.items():
            if matches(key, pattern):
                given.take_if(key, *values)
        if matches(key, *OFF_WHEN_NULL):
            given.take_if(key, None)


def _remedy(variables: list[str]) -> str:
    steps = [
        f"give the script's argument {name} after its name"
        if name.isdecimal()
        else f"set the environment variable {name}"
        for name in variables
    ]
    advice = " and ".join(steps) or "give what is missing as key=value after the script's name"
    return f"To mend that, {advice}, and import again."
