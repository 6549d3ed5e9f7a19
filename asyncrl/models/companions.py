"""The reference and the critic may start from other weights, which the policy's layers must fit."""

import json
from typing import Any

from msgspec import structs

from asyncrl.config import Config
from asyncrl.config.schema import Mode
from asyncrl.errors import ConfigError
from asyncrl.models.architecture import GENERAL, Architecture
from asyncrl.models.folder import StoredWeights
from asyncrl.models.source import (
    ModelSource,
    check_weights,
    fetch_weights,
    has_weights,
    open_source,
)

REFERENCE, CRITIC = "algo.reference", "critic.path"
Companions = dict[str, StoredWeights]  # by the setting that names them, if it is set
# A base model and its instruction-tuned one often differ in these, which change no log-probability.
MAY_DIFFER = {"context_length", "max_position_embeddings", "pad_token", "use_cache", "dtype"}
MAY_DIFFER |= {"pad_token_id", "bos_token_id", "eos_token_id", "architectures"}
MAY_DIFFER |= {"transformers_version", "_name_or_path"}


def open_companions(config: Config, policy: ModelSource, downloads: bool = True) -> Companions:
    """Find and check those weights. Without `downloads`, weights that are not here are left out."""
    found = {}
    for key in (REFERENCE, CRITIC) if config.mode is Mode.TRAIN else ():
        if (path := config.value_of(key)) is None:
            continue
        settings = config.model.model_copy(update={"path": path})
        layers = "transformers" if policy.architecture.family == GENERAL else "auto"
        try:
            source = open_source(settings, layers=layers)
            _check_alike(source, policy, but=["tied_embeddings"])  # The weights may yet untie them.
            if downloads or has_weights(source):
                source = (fetch_weights if downloads else check_weights)(settings, source)
                _check_alike(source, policy, but=[])
                found[key] = source.weights
        except ConfigError as error:
            raise ConfigError(f"{key}: {str(error).removeprefix('model.path: ')}") from None
    return found


def _check_alike(source: ModelSource, policy: ModelSource, but: list[str]) -> None:
    theirs, ours = _shape_of(source.architecture), _shape_of(policy.architecture)
    for name in ours | theirs:
        if name not in but and theirs.get(name) != ours.get(name):
            raise ConfigError(
                f"the model must have the shape of model.path, but its {name} is "
                f"{theirs.get(name)} and not {ours.get(name)}."
            )
    if source.tokenizer.get_vocab() != policy.tokenizer.get_vocab():
        raise ConfigError("the model's tokenizer has another vocabulary than that of model.path.")


def _shape_of(model: Architecture) -> dict[str, Any]:
    values = structs.asdict(model)
    del values["rope_frequencies"]  # They follow from the other fields, and are too many to show.
    return _kept(json.loads(values.pop("hf_config") or "{}") | values)


def _kept(values: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in values.items() if name not in MAY_DIFFER}
    return {name: _kept(x) if isinstance(x, dict) else x for name, x in kept.items()}
