"""A conversion is what the importer makes of a script: settings, and all it has to say of them."""

from dataclasses import dataclass, field
from typing import Any

MISSING = "???"  # stands for a required setting that the script does not give


@dataclass
class Conversion:
    """The settings are by dotted name. The first two lists hold sentences."""

    settings: dict[str, Any] = field(default_factory=dict)
    unconverted: list[str] = field(default_factory=list)  # these mark the config
    notes: list[str] = field(default_factory=list)  # how settings came about, and what differs
    harmless: list[str] = field(default_factory=list)  # overrides that do not change learning
    idle: list[str] = field(default_factory=list)  # overrides that verl would not use either
    command: str = "train"  # the command that the config is for

    def set(self, key: str, value: Any) -> None:
        """Set a setting, unless the value is None or an empty mapping."""
        if value is not None and value != {}:
            self.settings[key] = value

    def get(self, key: str, default: Any = None) -> Any:
        return self.settings.get(key, default)

    def pass_to_megatron(self, options: dict[str, Any]) -> None:
        """Add those of these options that are not None to `learner.megatron_args`."""
        given = {name: value for name, value in options.items() if value is not None}
        self.set("learner.megatron_args", self.get("learner.megatron_args", {}) | given)

    def note(self, sentence: str) -> None:
        self.notes.append(sentence)

    def mark(self, sentence: str, overrides: list[str] | None = None) -> None:
        """Record something that changes learning and was lost, with the overrides that ask it."""
        cited = f" The script has {', '.join(overrides)}." if overrides else ""
        self.unconverted.append(sentence + cited)


def in_sections(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Nest settings with dotted names under their sections."""
    sections: dict[str, dict[str, Any]] = {}
    for key, value in settings.items():
        section, name = key.split(".")
        sections.setdefault(section, {})[name] = value
    return sections
