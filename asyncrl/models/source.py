"""This module turns `model.path` and `model.overrides` into a checked model on the local disk."""

import json
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncrl.config.load import suggest
from asyncrl.config.schema import ModelSettings
from asyncrl.errors import ConfigError
from asyncrl.models.architecture import Architecture, architecture_of, first_misfit
from asyncrl.models.families import all_families
from asyncrl.models.folder import stored_tensors, weight_files

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]


@dataclass(frozen=True)
class ModelSource:
    """A source is a model's folder, with all that was read from it apart from the weights."""

    folder: Path
    hf_config: Any
    tokenizer: Any
    architecture: Architecture
    stop_tokens: list[int]


def open_source(settings: ModelSettings) -> ModelSource:
    """Read all but the weights, which `fetch_weights` gets once the cheap checks have passed."""
    folder = _locate(settings.path, SMALL_FILES)
    hf_config = _read_config(folder, settings)
    architecture = architecture_of(hf_config)
    tokenizer = _read_tokenizer(folder)
    return ModelSource(
        folder, hf_config, tokenizer, architecture, _stops(folder, hf_config, tokenizer)
    )


def open_architecture(settings: ModelSettings) -> Architecture:
    """Read the model's shape, for which only its config.json is needed."""
    return architecture_of(_read_config(_locate(settings.path, ["config.json"]), settings))


def open_tokenizer(settings: ModelSettings) -> Any:
    return _read_tokenizer(_locate(settings.path, SMALL_FILES))


def has_weights(source: ModelSource) -> bool:
    """Say whether the weights are on the disk. A download may have been broken off."""
    try:
        is_there = [file.exists() for file in weight_files(source.folder)]
    except Exception:
        return True  # so that `check_weights` says what is wrong with their index
    return any(is_there) and (all(is_there) or source.folder.parent.name != "snapshots")


def fetch_weights(settings: ModelSettings, source: ModelSource) -> None:
    """Download the weights unless they are on the disk, and check them."""
    _locate(settings.path, ["model*.safetensors"])
    check_weights(settings, source)


def check_weights(settings: ModelSettings, source: ModelSource) -> None:
    """Raise `ConfigError` unless the folder has every tensor that the config needs."""
    folder = source.folder
    try:
        if not weight_files(folder):
            raise ConfigError(f"model.path: {settings.path} has no safetensors weights.")
        shapes = {name: stored.shape for name, stored in stored_tensors(folder).items()}
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"model.path: cannot read the weights in {folder}: {error}") from None
    if misfit := first_misfit(shapes, source.architecture):
        raise ConfigError(f"model.path: the weights do not fit the model's config: {misfit}.")


def save_model_files(source: ModelSource, folder: Path) -> None:
    """Write the config with its overrides, and the tokenizer, for engines and exports."""
    source.hf_config.save_pretrained(folder)
    source.tokenizer.save_pretrained(folder)
    if (source.folder / "generation_config.json").exists():
        shutil.copyfile(source.folder / "generation_config.json", folder / "generation_config.json")


def _locate(path: str, patterns: list[str]) -> Path:
    local = Path(path).expanduser()
    if local.is_dir():
        _refuse_checkpoint(local.absolute())
        return local.absolute()
    if local.exists() or path.startswith((".", "/", "~")) or path.count("/") > 1:
        raise ConfigError(f"model.path: there is no folder {path}.")

    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(path, allow_patterns=patterns))
    except Exception as error:
        reason = str(error).strip().splitlines()[0]
        raise ConfigError(
            f"model.path: {path} is not a folder, and Hugging Face did not provide it: {reason}"
        ) from None


def _refuse_checkpoint(folder: Path) -> None:
    """Say how to get a model from a run's folder, its checkpoints, or a part of one of them."""
    if (folder / "config.json").exists():
        return
    for run in [folder, *folder.parents[:3]]:
        inside = "/".join(folder.relative_to(run).parts)
        found = re.fullmatch(r"(?:checkpoints(?:/step-(\d+)(?:/learner)?)?)?", inside)
        if found and (run / "run.json").exists():
            step = f" --step {int(found[1])}" if found[1] else ""
            has_model = not step and (run / "model" / "config.json").exists()
            raise ConfigError(
                f"model.path: {folder} belongs to a run, and is not a Hugging Face model. Make one "
                f"with `asyncrl export {shlex.quote(str(run))}{step}`, and name the folder that it "
                "prints." + (f" The run's final model is {run / 'model'}." if has_model else "")
            )
    if any((part / ".metadata").exists() for part in (folder, folder / "learner")):
        raise ConfigError(
            f"model.path: {folder} is a checkpoint, and not a Hugging Face model. Make one with "
            "`asyncrl export RUN --step N`, while the checkpoint is in its run's folder."
        )


def _read_config(folder: Path, settings: ModelSettings) -> Any:
    try:
        values = json.loads((folder / "config.json").read_text())
    except (OSError, ValueError) as error:
        raise ConfigError(f"model.path: cannot read config.json in {folder}: {error}") from None
    family = values.pop("model_type", None)
    supported = list(all_families())
    if family not in supported:
        raise ConfigError(
            f"model.path: {settings.path} has the architecture {family}, which is not supported. "
            f"The supported ones are {', '.join(supported)}."
        )

    from transformers import AutoConfig

    known = {*values, *AutoConfig.for_model(family).to_dict(), "rope_theta", "rope_scaling"}
    known.discard("model_type")
    for key in settings.overrides:
        if key not in known:
            raise ConfigError(f"model.overrides: the config has no {key}.{suggest(key, known)}")
    try:
        return AutoConfig.for_model(family, **_with_overrides(values, settings.overrides))
    except Exception as error:
        raise ConfigError(f"model.path, model.overrides: the config is invalid: {error}") from None


def _with_overrides(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    # Older configs and most users say rope_theta and rope_scaling; transformers 5 keeps both in
    # rope_parameters, and would ignore the old names beside the new one.
    merged = values | overrides
    rope: dict[str, Any] = {}
    for layer in (values, overrides):
        rope |= layer.get("rope_scaling") or {}
        rope |= layer.get("rope_parameters") or {}
        if "rope_theta" in layer:
            rope["rope_theta"] = layer["rope_theta"]
        if layer is overrides and layer.get("rope_scaling", {}) is None:
            rope = {key: value for key, value in rope.items() if key == "rope_theta"}
    merged.pop("rope_theta", None)
    merged.pop("rope_scaling", None)
    rope["rope_type"] = rope.pop("type", rope.get("rope_type", "default"))
    merged["rope_parameters"] = rope
    if "num_hidden_layers" in overrides and "layer_types" not in overrides:
        merged.pop("layer_types", None)  # it has an entry for each layer, and can be derived
    return merged


def _read_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer_config.json")):
        raise ConfigError(f"model.path: {folder} has no tokenizer.")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(f"model.path: cannot load the tokenizer in {folder}: {error}") from None


def _stops(folder: Path, hf_config: Any, tokenizer: Any) -> list[int]:
    """Models name their end-of-sequence tokens in up to three places."""
    named = [hf_config.eos_token_id, tokenizer.eos_token_id]
    if (folder / "generation_config.json").exists():
        generation = json.loads((folder / "generation_config.json").read_text())
        named.append(generation.get("eos_token_id"))
    stops: set[int] = set()
    for ids in named:
        if ids is not None:
            stops.update(ids if isinstance(ids, list) else [ids])
    return sorted(token for token in stops if token < hf_config.vocab_size)
