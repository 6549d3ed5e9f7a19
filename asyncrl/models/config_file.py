"""This module reads a model's config.json, and applies `model.overrides` in the file's own style.

Older configs and most users say rope_theta and rope_scaling. transformers 5 keeps both in
rope_parameters, which transformers 4 does not read.
"""

import copy
import json
from pathlib import Path
from typing import Any

from asyncrl.config.load import suggest
from asyncrl.config.schema import ModelSettings
from asyncrl.errors import ConfigError
from asyncrl.models.families import all_families

ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")


def read_config(
    folder: Path, settings: ModelSettings, as_first_release: bool = False
) -> tuple[Any, dict[str, Any]]:
    """Return the config with its overrides, as transformers' object and as the file's values."""
    try:
        stored = dict(json.loads((folder / "config.json").read_text()))
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"model.path: cannot read config.json in {folder}: {error}") from None
    _check_type(stored, settings)
    try:
        defaults = _parse({"model_type": stored["model_type"]})
        if not isinstance(stored.get("text_config"), dict):
            _check_keys(settings.overrides, {*stored, *defaults.to_dict()})
            return _overridden(stored, settings.overrides, folder, as_first_release)
        # An override goes to the language model's config, and to the outer one if that has the key.
        inner = _parse(stored).text_config
        text_keys = {*stored["text_config"], *inner.to_dict(), *ROPE_KEYS}
        _check_keys(settings.overrides, {*stored, *defaults.to_dict(), *text_keys})
        for_text = {key: x for key, x in settings.overrides.items() if key in text_keys}
        outer = {
            key: x for key, x in settings.overrides.items() if key in stored or key not in text_keys
        }
        if for_text:
            text = {"model_type": inner.model_type} | stored["text_config"]
            outer["text_config"] = _overridden(text, for_text, folder, False)[1]
        return _parse(stored | outer), stored | outer
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"model.path, model.overrides: the config is invalid: {error}") from None


def class_name_of(hf_config: Any) -> str:
    """Name the class that holds all of a model's tensors, with those of its vision tower."""
    from transformers.models.auto import modeling_auto

    kind = hf_config.model_type
    name = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
    if has_vision_tower(hf_config):
        name = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind, name)
    if name is None or getattr(hf_config, "is_encoder_decoder", False):
        raise ConfigError(f"model.path: a {kind} model is not a causal language model.")
    return name


def text_part(values: dict[str, Any]) -> dict[str, Any]:
    """Return the language model's values, which a model with a vision tower keeps apart."""
    return values.get("text_config") or values


def has_vision_tower(hf_config: Any) -> bool:
    return getattr(hf_config, "vision_config", None) is not None


def _overridden(
    stored: dict[str, Any], overrides: dict[str, Any], folder: Path, as_first_release: bool
) -> tuple[Any, dict[str, Any]]:
    values = stored | overrides
    if "num_hidden_layers" in overrides and "layer_types" not in overrides:
        values.pop("layer_types", None)  # It has an entry for each layer, and can be derived.
    default_rope = getattr(_parse({"model_type": stored["model_type"]}), "rope_parameters", None)
    # Some models have no rope, and some have one for each kind of layer.
    if "rope_type" not in (default_rope or {}) or values.keys().isdisjoint(ROPE_KEYS):
        return _parse(values), values
    others = {key: value for key, value in values.items() if key not in ROPE_KEYS}
    rope = _merged_rope(stored, overrides, as_first_release)
    hf_config = _parse(others | {"rope_parameters": rope})
    is_overridden = not overrides.keys().isdisjoint(ROPE_KEYS)
    is_as_stored = not is_overridden and _rope_of(_parse(values)) == _rope_of(hf_config)
    if is_as_stored:
        return hf_config, values
    if not is_overridden and not as_first_release:
        keys = " and ".join(key for key in ROPE_KEYS if stored.get(key))
        raise ConfigError(
            f"model.path: config.json in {folder} has {keys}, of which transformers would ignore "
            "a part. Keep either rope_parameters, or rope_theta with rope_scaling."
        )
    rope["rope_theta"] = hf_config.rope_parameters["rope_theta"]
    return hf_config, others | _in_style_of(stored, rope)


def _check_type(stored: dict[str, Any], settings: ModelSettings) -> None:
    from transformers import CONFIG_MAPPING, __version__

    if not isinstance(kind := stored.get("model_type"), str) or kind not in CONFIG_MAPPING:
        raise ConfigError(
            f"model.path: {settings.path} has the architecture {kind}, which is not supported: "
            f"transformers {__version__} does not know it, and a model's own code is not run."
        )
    if stored.get("per_layer_config") and kind in all_families():
        raise ConfigError("model.path: the model uses per_layer_config, which is not supported.")


def _check_keys(overrides: dict[str, Any], keys: set[str]) -> None:
    known = {*keys, *ROPE_KEYS} - {"model_type"}
    for key in overrides:
        if key not in known:
            raise ConfigError(f"model.overrides: the config has no {key}.{suggest(key, known)}")


def _parse(values: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(**copy.deepcopy(values))  # transformers changes nested values.


def _rope_of(hf_config: Any) -> dict[str, Any]:
    return {key: value for key, value in hf_config.rope_parameters.items() if key != "type"}


def _merged_rope(
    stored: dict[str, Any], overrides: dict[str, Any], as_first_release: bool
) -> dict[str, Any]:
    rope: dict[str, Any] = {}
    for layer in (stored, overrides):
        both = [layer.get("rope_parameters") or {}, layer.get("rope_scaling") or {}]
        for given in reversed(both) if as_first_release else both:
            rope |= given
            if "rope_type" in given and not as_first_release:
                rope.pop("type", None)  # That is the older name of `rope_type`.
        if "rope_theta" in layer:
            rope["rope_theta"] = layer["rope_theta"]
    if overrides.get("rope_scaling", {}) is None:
        rope = {key: value for key, value in rope.items() if key == "rope_theta"}
    rope["rope_type"] = rope.pop("type", rope.get("rope_type", "default"))
    return rope


def _in_style_of(stored: dict[str, Any], rope: dict[str, Any]) -> dict[str, Any]:
    """Spell the rope's parameters with the keys that the file uses for them."""
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    is_scaled = rope["rope_type"] != "default"
    older = {"rope_theta": rope["rope_theta"], "rope_scaling": scaling if is_scaled else None}
    if "rope_parameters" not in stored:
        return older
    return {"rope_parameters": rope} | (older if older.keys() & stored.keys() else {})
