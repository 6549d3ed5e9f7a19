"""This module turns a YAML file and `key=value` overrides into a `Config`, or one clear error."""

import copy
import difflib
import json
import re
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from asyncrl.config import supervised
from asyncrl.config.lists import UNION_TAGS
from asyncrl.config.relocate import in_its_folder, is_a_runs_config, mode_of_run
from asyncrl.config.schema import Config, Mode, all_settings
from asyncrl.config.task import DataSource
from asyncrl.errors import ConfigError

QUICKSTART = Path(__file__).with_name("quickstart.yaml")
TEXT_OR_LIST = ("data.train", "data.eval", "reward.fn")
IN_A_SOURCE = re.compile(r"data\.(train|eval)\.([^.]+)\.")  # by its name, or its place from 0
EXPONENT = re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$")
MARK = "unconverted"  # an importer lists under this key what makes a config another experiment
BIASED_SAMPLING = ("rollout.top_p", "rollout.top_k", "rollout.min_p", "rollout.repetition_penalty")

ConfigSource = Mapping[str, Any] | str | PathLike[str] | None


# PyYAML with patches, and not ruamel.yaml, which reads existing configs otherwise. As YAML 1.2 it
# takes `enable_thinking: no` for text, which is true, and 010 for ten. As YAML 1.1 it takes the key
# n for false and 4:00:00 for 14400. Either way it lets a key repeat beside a merge key.
class _Loader(yaml.SafeLoader):
    """This loader refuses a repeated key, where PyYAML would keep the last without a word."""

    def construct_yaml_int(self, node: yaml.ScalarNode) -> Any:
        # In YAML 1.1, the time 4:00:00 is a number in base 60.
        return node.value if ":" in node.value else super().construct_yaml_int(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """This dumper quotes whatever text `_Loader` would take for something else."""


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)
# PyYAML reads 1e-5 as text, because it wants a dot.
for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT, list("-+0123456789"))


def load_config(source: ConfigSource = None, overrides: Iterable[str] = ()) -> Config:
    """Read settings from a YAML file or a mapping (None: the quickstart), then apply overrides.

    Settings go on top of those in the file that their key `base` names, if they have one.
    The `config.yaml` in a run's folder means that folder, wherever the run was started.
    """
    return load_for(None, source, overrides)


def load_for(mode: Mode | None, source: ConfigSource, overrides: Iterable[str] = ()) -> Config:
    """Load settings for a run in that mode. With None, a run's own config keeps its run's mode."""
    if isinstance(source, Mapping):
        settings = _on_its_base(copy.deepcopy(dict(source)), Path(), [])
    else:
        file = QUICKSTART if source is None else Path(source).expanduser()
        settings = _on_its_base(in_its_folder(_read_file(file), file), file.parent, [file])
    for section in Config.model_fields:
        if settings.get(section) is None:
            settings[section] = {}
    if source is None and mode is Mode.SUPERVISED:
        supervised.take_unused(settings)  # The user did not set the quickstart's.
    for override in overrides:
        _apply_override(settings, override)
    is_own = isinstance(source, str | PathLike) and _is_in_its_run(file, settings["run"])
    mode, unused = mode or (mode_of_run(file) if is_own else Mode.TRAIN), []
    if mode is Mode.SUPERVISED:
        unused = supervised.take_unused(settings)
        supervised.put_fixed(settings)
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        raise ConfigError("\n".join(_explain(problem) for problem in error.errors())) from None
    config._is_a_runs_own, config._mode, config._unused = is_own, mode, tuple(unused)
    return config


def reloaded(config: Config) -> Config:
    """Return a copy of the settings, after checking the values that were assigned to them."""
    copy = load_for(config.mode, config.model_dump())
    copy._unused = config._unused or copy._unused
    return copy


def _is_in_its_run(file: Path, run: Any) -> bool:
    folder = run.get("dir") if isinstance(run, dict) else None
    if not (folder and isinstance(folder, str)):
        return False
    return file.resolve() == (Path(folder).expanduser() / "config.yaml").resolve()


def dump_config(config: Config) -> str:
    """Return every setting that the run's mode uses, as YAML that `load_config` reads back."""
    settings = config.model_dump(mode="json")
    if config.is_supervised:
        supervised.take_unused(settings)
    return dump_settings({name: section for name, section in settings.items() if section})


def dump_settings(settings: dict[str, Any]) -> str:
    """Return a mapping of sections as YAML that `load_config` can read."""
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def as_overrides(config: Config) -> list[str]:
    """Return the overrides that turn the defaults into this config."""
    overrides = []
    for section, settings in config.model_dump(mode="json", exclude_defaults=True).items():
        for name, value in settings.items():
            key = f"{section}.{name}"
            if config.is_supervised and supervised.is_unused(key):
                continue
            if not (isinstance(value, str) and _parse_value(key, value) == value):
                value = json.dumps(value, ensure_ascii=False)
            overrides.append(f"{key}={value}")
    return overrides


def suggest(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" for an error about an unknown name, or "" if none is close."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def on_one_line(text: str) -> str:
    """Blank out what would end a comment or steer a terminal, such as a line break or an escape."""
    return "".join(character if character.isprintable() else " " for character in text)


def _read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as stream:  # as bytes, so that PyYAML detects a BOM and UTF-16
            settings = yaml.load(stream, _Loader)
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError) as error:  # the latter for a date such as 2024-13-45
        raise ConfigError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} must hold sections of settings, such as model: and data:.")
    return settings


def _on_its_base(settings: dict[str, Any], folder: Path, above: list[Path]) -> dict[str, Any]:
    """Lay settings over those of their `base`, whose path starts at their own file's folder."""
    if MARK in settings:
        raise ConfigError(_explain_mark(settings[MARK], str(above[-1]) if above else "The config"))
    name = settings.pop("base", None)
    if name is None:
        return settings
    if not isinstance(name, str):
        raise ConfigError(f"base is the path of one config file, not {name!r}.")
    file = folder / Path(name).expanduser()
    base = _read_file(file)
    if any(map(file.samefile, above)):
        raise ConfigError(f"{file} is its own base: {' -> '.join(map(str, [*above, file]))}.")
    if is_a_runs_config(file) and isinstance(base.get("run"), dict):
        base["run"].pop("dir", None)  # or the new experiment would resume that run
    base = _on_its_base(base, file.parent, [*above, file])
    return _merged(base, {key: value for key, value in settings.items() if value is not None})


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merged(base.get(key), value) for key, value in changes.items()}


def _apply_override(settings: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise ConfigError(f"An override looks like section.key=value, not {override!r}.")
    if key == "base":
        raise ConfigError("base belongs in a config file. Here, give that file as CONFIG instead.")
    *parents, name = key.split(".")
    target = settings
    if (inside := IN_A_SOURCE.match(key)) and (entries := _listed(settings["data"], inside[1])):
        target, parents = _source_in(entries, inside[2], key), parents[3:]
        if parents and target.get(parents[0]) is None:  # A run's config.yaml has null there.
            target[parents[0]] = {}
    for parent in parents:
        target = target.setdefault(parent, {})
        if not isinstance(target, dict):
            raise ConfigError(f"Cannot set {key}: {parent} is not a section or a mapping.")
    target[name] = _parse_value(key, text)


def _listed(data: Any, name: str) -> list[Any]:
    return data[name] if isinstance(data, dict) and isinstance(data.get(name), list) else []


def _source_in(entries: list[Any], wanted: str, key: str) -> dict[str, Any]:
    """Return the entry with this name, or else at this place, as a mapping that can be changed."""
    names = [str(x.get("name") or "") if isinstance(x, dict) else "" for x in entries]
    places = [str(place) for place in range(len(entries))]
    if wanted not in names + places:
        known = ", ".join(name or place for name, place in zip(names, places, strict=True))
        raise ConfigError(f"Cannot set {key}: there is no source {wanted}, only {known}.")
    place = names.index(wanted) if wanted in names else int(wanted)
    # Entries may share a section through a YAML anchor, and only this one is to change.
    entry = copy.deepcopy(entries[place])
    entries[place] = entry if isinstance(entry, dict) else {"path": entry}
    return entries[place]


def _parse_value(key: str, text: str) -> Any:
    field = all_settings().get(key)
    if inside := IN_A_SOURCE.match(key):
        key = key[inside.end() :]
        field = all_settings().get(key) or DataSource.model_fields.get(key)
    is_text = field is not None and field.annotation in (str, str | None)
    if (is_text or (key in TEXT_OR_LIST and not text.startswith(("[", "{")))) and text != "null":
        return text  # a folder named 007 or a column named no stays as typed
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError):
        raise ConfigError(f"Cannot read the value of {key}: {text!r} is not valid YAML.") from None


def _explain_mark(entries: Any, source: str) -> str:
    entries = entries if isinstance(entries, list) else [entries] if entries else []
    lines = [
        f"{source} is marked as {MARK}, so it would not run the experiment that it was imported "
        "from.",
        *(f"- {entry}" for entry in entries),
        f"Mend each of these or decide to do without it, and then delete the key `{MARK}` and its "
        "list.",
    ]
    return "\n".join(map(on_one_line, lines))


def _explain(problem: Any) -> str:
    key = ".".join(str(part) for part in problem["loc"] if part not in UNION_TAGS)
    if problem["type"] == "missing":
        return f"{key} must be set."
    if problem["type"] == "extra_forbidden":
        return _explain_unknown(key, problem["input"])
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}.".removeprefix(": ")
    if problem["type"] == "model_type":
        return f"{key} is a section of settings, not {problem['input']!r}."
    return f"{key}: {problem['msg']}, not {problem['input']!r}."


def _explain_unknown(key: str, value: Any) -> str:
    if key in BIASED_SAMPLING:
        return (
            f"{key} is refused: the sampler would draw from another distribution than the "
            "learner scores, which biases the importance ratio. Use rollout.temperature."
        )
    if "." not in key and isinstance(value, dict) and value:
        key = f"{key}.{next(iter(value))}"
    known = all_settings()
    if key in known:
        return f"Write {key} nested under its section; dots are for the command line."
    if (inside := IN_A_SOURCE.match(key)) and key[inside.end() :].count(".") == 1:
        return f"Unknown setting {key}.{suggest(key[inside.end() :], known)}"
    if re.search(r"\.\d+\.", key):
        return f"Unknown setting {key}. The settings page lists the keys of an entry."
    last_part = key.rpartition(".")[2]
    same_name = [name for name in known if name.endswith(f".{last_part}")]
    hint = suggest(key, same_name) or suggest(key, known)
    if not hint and same_name:
        hint = f" Did you mean {same_name[0]}?"
    return f"Unknown setting {key}.{hint}"
