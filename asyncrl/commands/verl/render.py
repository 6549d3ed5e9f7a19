"""This module writes a conversion as a config file, and as a report for the terminal."""

from asyncrl.commands.verl.conversion import Conversion, in_sections
from asyncrl.config.load import MARK, dump_settings, on_one_line

WARNING = [
    "NOT THE SAME EXPERIMENT: parts of the verl script that change learning were not converted.",
    f"Every command refuses this config until you have dealt with them and deleted `{MARK}`.",
]


def config_text(result: Conversion) -> str:
    """Return the config: its mark if it has one, comments on the conversion, and the settings."""
    text = _comments(report_lines(result)) + dump_settings(in_sections(result.settings))
    if not result.unconverted:
        return text
    mark = dump_settings({MARK: [on_one_line(entry) for entry in result.unconverted]})
    return f"{_comments(WARNING)}{mark}\n{text}"


def warning_lines(result: Conversion) -> list[str]:
    """Return the lines that say why the config is marked, or none if it is not."""
    return WARNING + _items(result.unconverted) if result.unconverted else []


def report_lines(result: Conversion) -> list[str]:
    """Return the lines on how the settings came about, and on what was left out at no cost."""
    lines = [f"Converted from verl, for asyncrl {result.command}:", *_items(result.notes)]
    if result.harmless:
        lines += ["Not carried over, and no change to what is learnt:", *_items(result.harmless)]
    if result.idle:
        lines += ["Not carried over, and without effect in verl too:", *_items(result.idle)]
    return lines


def _items(entries: list[str]) -> list[str]:
    return [f"- {on_one_line(entry)}" for entry in entries]


def _comments(lines: list[str]) -> str:
    return "".join(f"# {line}\n" for line in lines)
