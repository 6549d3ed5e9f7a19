"""This module joins runs that differ only in their seed, and names what sets the others apart."""

import json
import re
from dataclasses import dataclass

from asyncrl.commands.report.progress import RunProgress
from asyncrl.config.schema import all_settings
from asyncrl.config.sources import take_own_sections
from asyncrl.config.teacher import hide_teachers_secrets
from asyncrl.records.sinks import MAY_HOLD_SECRETS

# These do not set runs apart. `sweep --halve` ends some sooner, on the whole run's schedule.
IGNORED = ("run.seed", "run.dir", "run.steps", "learner.schedule_steps")
MOST_KEYS_IN_A_NAME = 3
NEVER_SHOWN = "the sources' own sections"  # They set runs apart, but may hold secrets.
PLAIN = re.compile(r"(?!.*://)[\w./:+-]*")  # This is a number, a switch or a name, but no URL.


@dataclass(frozen=True)
class Setting:
    """A setting is one or more runs with the same config, each with a seed of its own."""

    name: str
    runs: list[RunProgress]

    @property
    def has_seeds(self) -> bool:
        return len(self.runs) > 1


def settings_of(runs: list[RunProgress]) -> list[Setting]:
    joined: list[tuple[dict[str, str], list[RunProgress]]] = []
    for run in runs:
        values, seed = _values_of(run), run.config.run.seed
        for others_values, others in joined:
            if others_values == values and all(x.config.run.seed != seed for x in others):
                others.append(run)
                break
        else:
            joined.append((values, [run]))

    folders = [its_runs[0].folder.root for _, its_runs in joined]
    names = [folder.resolve().name for folder in folders]
    if len(joined) < len(runs):  # a folder's name would stand for one seed alone
        bare = [re.sub(r"[-_]?seed-?\d+$", "", x.name) or x.parent.name for x in folders]
        names = _by_difference([values for values, _ in joined]) or bare
    if len(set(names)) < len(names):
        names = list(map(str, folders))
    return [Setting(name, its_runs) for name, (_, its_runs) in zip(names, joined, strict=True)]


def _values_of(run: RunProgress) -> dict[str, str]:
    """Return each setting as text. A Slurm job's data lies in its own folder, whichever that is."""
    dumped = run.config.model_dump(mode="json")
    hide_teachers_secrets(dumped)
    own = json.dumps([x for x in enumerate(take_own_sections(dumped["data"])) if x[1]])
    values = {NEVER_SHOWN: own.replace(f"{run.config.run.dir}/", "")}
    for key in all_settings():
        section, name = key.split(".")
        value = dumped[section][name]
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        values[key] = "" if key in IGNORED else text.replace(f"{run.config.run.dir}/", "")
    return values


def _by_difference(configs: list[dict[str, str]]) -> list[str] | None:
    keys = [key for key in configs[0] if len({values[key] for values in configs}) > 1]
    if NEVER_SHOWN in keys or not 0 < len(keys) <= MOST_KEYS_IN_A_NAME:
        return None
    delicate = [key for key in keys if key.split(".")[0] in MAY_HOLD_SECRETS]
    if not all(PLAIN.fullmatch(values[key]) for values in configs for key in delicate):
        return None
    return [" ".join(f"{key.split('.')[1]}={values[key]}" for key in keys) for values in configs]
