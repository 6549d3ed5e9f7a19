"""This module turns `model.path` and `model.overrides` into a checked model on the local disk."""

import copy
import json
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from msgspec import structs

from asyncrl.config.schema import ModelSettings
from asyncrl.errors import ConfigError
from asyncrl.models import export_files, fit
from asyncrl.models.adapter import read_adapter
from asyncrl.models.architecture import GENERAL, Architecture, output_name
from asyncrl.models.config_file import class_name_of, read_config
from asyncrl.models.export_files import GENERATION_CONFIG
from asyncrl.models.folder import (
    ADAPTER_WEIGHTS,
    FOR_EXPORT,
    StoredWeights,
    first_release_weight_files,
    stored_tensors,
    weight_files,
    weights_in,
)
from asyncrl.models.locate import ModelFolders, locate, locate_model
from asyncrl.models.processor import (
    PROCESSOR_FILES,
    apply_image_args,
    copy_processor,
    processor_template,
)
from asyncrl.models.route import choose_route
from asyncrl.models.tensors import find_tensors

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model*"]
TOKENIZER_MARKS = ("tokenizer.json", "tokenizer_config.json")


@dataclass(frozen=True)
class ModelSource:
    """A source is a model's folders, with all that was read from them apart from the weights."""

    folders: ModelFolders
    hf_config: Any
    config_values: dict[str, Any]  # These are config.json's own, with the overrides.
    tokenizer: Any
    own_template: Any  # The tokenizer came with this chat template, which a run may replace.
    architecture: Architecture
    stop_tokens: list[int]
    as_first_release: bool
    notes: tuple[str, ...]  # These say why the model takes the general route, and what it lacks.
    # `check_weights` gives these two. It also unties the architecture if the weights demand it.
    weights: StoredWeights = field(default_factory=StoredWeights)
    warnings: tuple[str, ...] = ()

    @property
    def folder(self) -> Path:
        """This local folder can stand for `model.path`."""
        return self.folders.adapter or self.folders.base


def open_source(
    settings: ModelSettings, as_first_release: bool = False, layers: str = "auto"
) -> ModelSource:
    """Read all but the weights, which `fetch_weights` gets once the cheap checks have passed.

    A run that the first release started goes on with the model that it has been training. So
    `as_first_release` applies no adapter, unties nothing, and gives YaRN no longer context.
    `layers` is the value of `learner.layers`.
    """
    if as_first_release:
        folders = ModelFolders(locate(settings.path, SMALL_FILES), settings.path)
    else:
        folders = locate_model(settings.path, SMALL_FILES)
    hf_config, values = read_config(folders.base, settings, as_first_release)
    model, notes = choose_route(hf_config, layers)
    if as_first_release:
        context = min(model.context_length, hf_config.max_position_embeddings)
        model = structs.replace(model, context_length=context)
    # SGLang takes the context from this key alone, even with YaRN. Exports keep the source's value.
    text = hf_config.get_text_config()
    if 0 < (getattr(text, "max_position_embeddings", None) or 0) < model.context_length:
        text.max_position_embeddings = model.context_length
    # SGLang and vLLM go by this name, and a model saved without its head has another.
    hf_config.architectures = [class_name_of(hf_config)]
    tokenizer = _read_tokenizer(folders)
    stops = _stops(folders.first_with(GENERATION_CONFIG), hf_config, tokenizer)
    template = tokenizer.chat_template
    return ModelSource(
        folders, hf_config, values, tokenizer, template, model, stops, as_first_release, notes
    )


def open_architecture(settings: ModelSettings, layers: str = "auto") -> Architecture:
    """Read the model's shape as its config.json gives it, for which no other file is needed."""
    folders = locate_model(settings.path, ["config.json"])
    return choose_route(read_config(folders.base, settings)[0], layers)[0]


def open_tokenizer(settings: ModelSettings) -> Any:
    return _read_tokenizer(locate_model(settings.path, SMALL_FILES))


def has_weights(source: ModelSource) -> bool:
    """Say whether the weights are on the disk. A download may have been broken off."""
    base, adapter = source.folders.base, source.folders.adapter
    if adapter and _is_download(adapter) and not (adapter / ADAPTER_WEIGHTS).exists():
        return False
    try:
        is_there = [file.exists() for file in files_of(source)]
    except Exception:
        return True  # `check_weights` will then say what is wrong with the weights' index
    return any(is_there) and (all(is_there) or not _is_download(base))


def files_of(source: ModelSource) -> list[Path]:
    """List the files of the source's weights, apart from an adapter's."""
    if source.as_first_release:
        return first_release_weight_files(source.folders.base)
    return weight_files(source.folders.base, source.config_values.get("transformers_weights"))


def fetch_weights(settings: ModelSettings, source: ModelSource) -> ModelSource:
    """Download the weights unless they are on the disk, and return what `check_weights` does."""
    folders, patterns = source.folders, ["model*.safetensors"]
    if source.config_values.get("transformers_weights"):
        patterns = ["*.safetensors"]
    if folders.adapter:
        locate(settings.path, [ADAPTER_WEIGHTS])
    locate(folders.base_name, patterns, folders.base_revision)
    return check_weights(settings, source)


def check_weights(settings: ModelSettings, source: ModelSource) -> ModelSource:
    """Return the source with its weights, or raise `ConfigError` unless they fit its config."""
    try:
        files = files_of(source)
        if not files:
            raise ConfigError(f"model.path: {source.folders.base_name} has no safetensors weights.")
        weights = weights_in(source.folders.base, files, is_tied=False)
        drops_layers = "num_hidden_layers" in settings.overrides
        if source.as_first_release:
            return _with_first_release_weights(source, weights, drops_layers)
        return _with_weights(source, weights, drops_layers)
    except ConfigError:
        raise
    except Exception as error:
        problem = f"cannot read the weights in {source.folder}: {error}"
        raise ConfigError(f"model.path: {problem}") from None


def save_model_files(
    source: ModelSource, folder: Path, image_args: dict[str, Any] | None = None
) -> None:
    """Write config and tokenizer twice: as loaded for the roles, and as they came for exports."""
    source.hf_config.save_pretrained(folder)
    source.tokenizer.save_pretrained(folder)
    own_files, template = folder / FOR_EXPORT, source.tokenizer.chat_template
    own_files.mkdir(exist_ok=True)
    export_files.write_config(source.config_values, source.hf_config, own_files)
    new_template = None if template == source.own_template else template
    export_files.copy_tokenizer(
        source.folders.first_with(*TOKENIZER_MARKS), new_template, own_files
    )
    generation = source.folders.first_with(GENERATION_CONFIG) / GENERATION_CONFIG
    for target in (folder, own_files) if generation.exists() else ():
        shutil.copyfile(generation, target / GENERATION_CONFIG)
    for target in (folder, own_files):
        copy_processor(source.folders.first_with(*PROCESSOR_FILES), target)
    apply_image_args(folder, source.hf_config, image_args or {})


def _with_weights(source: ModelSource, weights: StoredWeights, drops_layers: bool) -> ModelSource:
    model, hf_config, adapter = source.architecture, source.hf_config, source.folders.adapter
    if model.family == GENERAL:
        weights = _with_aliases(weights, model, adapter)
    fit.check_storage(weights, model)
    is_tied = model.tied_embeddings and not fit.has_own_head(weights, model)
    weights = structs.replace(weights, is_tied=is_tied, adapter=str(adapter) if adapter else None)
    warnings = []
    if model.tied_embeddings and fit.has_own_head(weights, model):
        model, hf_config = structs.replace(model, tied_embeddings=False), copy.deepcopy(hf_config)
        hf_config.tie_word_embeddings = False
        warnings.append(
            f"The model's config ties {output_name(model)} to the embedding, but their values "
            f"differ{' with the adapter' if is_tied else ''}. They are trained and exported untied."
        )
    origins = find_tensors(weights, model)
    fit.check_fit(origins, model)
    unused = fit.unused_tensors(origins, model, drops_layers)
    if drafts := fit.draft_tensors(unused):
        warnings.append(
            "The model's multi-token prediction is neither trained nor exported. It consists of "
            f"{fit.some_of(drafts)}."
        )
    if unused := sorted({*unused} - {*drafts}):
        raise ConfigError(
            f"model.path: the model's config has no place for {fit.some_of(unused)}. Correct the "
            "config, or remove what is not meant to be used from the weights."
        )
    if strays := fit.unused_files(weights):
        warnings.append(
            f"The model is loaded without {fit.some_of(strays)} in {weights.folder}, as "
            "transformers would load it."
        )
    return replace(
        source, hf_config=hf_config, architecture=model, weights=weights, warnings=tuple(warnings)
    )


def _with_aliases(
    weights: StoredWeights, model: Architecture, adapter: Path | None
) -> StoredWeights:
    from asyncrl.models.general.aliases import aliases_among

    names = [tensor.name for tensor in stored_tensors(weights.paths)]
    if adapter:
        found = read_adapter(adapter)
        names += [*found.overwritten, *found.saved, *found.factors]
    return structs.replace(weights, aliases=aliases_among(names, model))


def _with_first_release_weights(
    source: ModelSource, weights: StoredWeights, drops_layers: bool
) -> ModelSource:
    """Leave unused what the run has never used, and warn of it where a new run is refused."""
    model = source.architecture
    has_own_head = model.tied_embeddings and fit.has_own_head(weights, model)
    weights = structs.replace(weights, is_tied=model.tied_embeddings)
    origins = find_tensors(weights, model)
    fit.check_fit(origins, model)
    unused = [output_name(model)] if has_own_head else []
    # The adapter was opened, but never applied.
    if (source.folder / ADAPTER_WEIGHTS) in weights.paths:
        unused.append(ADAPTER_WEIGHTS)
        origins = {name: x for name, x in origins.items() if x.stored.file.name != ADAPTER_WEIGHTS}
    unused += fit.unused_files(weights) + fit.unused_tensors(origins, model, drops_layers)
    warning = (
        f"An earlier release started this run without {fit.some_of(unused)} of "
        f"{weights.folder}, and the run goes on that way. A new run uses or refuses them."
    )
    return replace(source, weights=weights, warnings=(warning,) if unused else ())


def _is_download(folder: Path) -> bool:
    return folder.parent.name == "snapshots"


def _read_tokenizer(folders: ModelFolders) -> Any:
    from transformers import AutoConfig, AutoTokenizer

    folder = folders.first_with(*TOKENIZER_MARKS)
    if not any((folder / name).exists() for name in TOKENIZER_MARKS):
        raise ConfigError(f"model.path: {folder} has no tokenizer.")
    try:
        # The config helps to choose the tokenizer's class, and an adapter's folder has none.
        config = (
            None
            if folder == folders.base
            else AutoConfig.from_pretrained(folders.base, trust_remote_code=False)
        )
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
        tokenizer.chat_template = processor_template(folder) or tokenizer.chat_template
        return tokenizer
    except Exception as error:
        raise ConfigError(f"model.path: cannot load the tokenizer in {folder}: {error}") from None


def _stops(folder: Path, hf_config: Any, tokenizer: Any) -> list[int]:
    """Models name their end-of-sequence tokens in up to three places."""
    text = hf_config.get_text_config()
    named = [getattr(config, "eos_token_id", None) for config in (hf_config, text)]
    named.append(tokenizer.eos_token_id)
    if (folder / GENERATION_CONFIG).exists():
        generation = json.loads((folder / GENERATION_CONFIG).read_text())
        named.append(generation.get("eos_token_id"))
    stops: set[int] = set()
    for ids in named:
        if ids is not None:
            stops.update(ids if isinstance(ids, list) else [ids])
    return sorted(token for token in stops if token < text.vocab_size)
