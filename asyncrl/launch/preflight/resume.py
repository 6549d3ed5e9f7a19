"""This module decides whether the settings can continue the run that a folder holds."""

import json
import re
import shlex
from typing import Any

import msgspec
import xxhash

from asyncrl.config import Config
from asyncrl.errors import ConfigError
from asyncrl.models.adapter import fingerprint
from asyncrl.models.architecture import GENERAL
from asyncrl.models.source import ModelSource, files_of, has_weights
from asyncrl.queue.resume import read_state
from asyncrl.records import checkpoints
from asyncrl.records.checksums import verify
from asyncrl.records.folder import RunFolder
from asyncrl.tasks.data.prepare import Prepared
from asyncrl.tasks.data.render import Renderer

SAMPLED_BYTES = 2**20
NOT_THE_SHAPE = ("transformers_version", "eos_token_id", "_name_or_path")
ANY_OTHER = "neither gae nor remax"
UNLESS_STORED = {
    "mode": "train",
    "lora.rank": 0,
    "lora.alpha": None,
    "model.adapter": None,
    "learner.layers": "megatron",
    "data.shuffle": True,
    "data.sampler": None,
    "algo.advantage": ANY_OTHER,
}

# These are compared by content, so the files may move.
CHANGED_CONTENT = {
    "model.architecture": "model.path or model.overrides now give a model of another shape",
    "model.weights": "model.path now has other weights",
    "model.adapter": "model.path does not have the adapter that the run started with, if any",
    "data.rows": "data.train or the data settings now give other prompts or answers",
    "data.prompt_template": "data.prompt_template is not the one that the run started with",
    "data.system_prompt": "data.system_prompt is not the one that the run started with",
    "data.chat_template": (
        "data.chat_template or else the model's own is not the template that the run started "
        "with (its model_files/ holds that one)"
    ),
    "env.tools": "env.tools now describes other tools to the model",
    "model.tokenizer": "model.path now has another tokenizer",
    "data.template_columns": "the columns that data.prompt_template reads now hold other values",
}


def identity_of(config: Config, source: ModelSource, train: list[Prepared]) -> dict[str, Any]:
    """Collect what must stay the same for a checkpoint to make sense."""
    return {
        **({"mode": config.mode.value} if config.is_supervised else {}),
        "batch.prompts": config.batch.prompts,
        "batch.samples_per_prompt": config.batch.samples_per_prompt,
        "run.seed": config.run.seed,
        # A checkpoint holds a critic for one of these, and groups of another size for the other.
        "algo.advantage": x if (x := config.algo.advantage) in ("gae", "remax") else ANY_OTHER,
        **learner_identity(config, source),
        # This comes before the rows, since it decides which are skipped.
        **_prompt_identity(config, source, train),
        "data.rows": [prepared.fingerprint for prepared in train],
        "data.template_columns": [prepared.template_columns for prepared in train],
        "data.shuffle": config.data.shuffle,
        # Only the class's name counts, so that its file may move and its code may be mended.
        "data.sampler": config.data.sampler and config.data.sampler.rpartition(":")[2],
        "data.weights": _first_weights(config),
    }


def _first_weights(config: Config) -> list[float | None]:
    """Weights may change. A checkpoint without a cursor needs those that its run began with."""
    folder, weights = (
        RunFolder(str(config.run.dir)),
        [x.weight for x in config.data.train_sources()],
    )
    has_begun = folder.marker.exists() and checkpoints.latest_step(folder) is not None
    return stored_identity(folder).get("data.weights", weights) if has_begun else weights


def learner_identity(config: Config, source: ModelSource) -> dict[str, Any]:
    """Collect the part of a run's identity that the learner's checkpoint depends on."""
    weights: dict[str, str | None] = {}
    if has_weights(source):  # only `check` goes on without them
        with files_of(source)[0].open("rb") as file:
            weights["model.weights"] = xxhash.xxh3_64_hexdigest(file.read(SAMPLED_BYTES))
        if not source.as_first_release:  # whose runs are known by the lack of this key
            adapter = source.folders.adapter
            weights["model.adapter"] = fingerprint(adapter) if adapter else None
    distributed = config.learner.megatron_args.get("use_distributed_optimizer", False)
    shape = json.loads(msgspec.json.encode(source.architecture))  # It is stored as JSON.
    for computed in ("rope_frequencies", "rope_gain"):  # another machine may round differently
        shape.pop(computed, None)
    if shape["family"] == GENERAL:
        # transformers' defaults and the parity check's choice may change between its releases.
        given = _shape_in(source.config_values)
        shape = {"family": GENERAL, "config": _hash(given), "tied": shape["tied_embeddings"]}
    return {
        "learner.dtype": config.learner.dtype,
        "learner.megatron_args.use_distributed_optimizer": distributed,
        "learner.layers": "transformers" if shape["family"] == GENERAL else "megatron",
        "learner.freeze_vision": config.learner.freeze_vision,
        "lora.rank": config.lora.rank,
        "lora.alpha": config.lora.alpha if config.lora.rank else None,
        "model.architecture": shape,
        **weights,
    }


def _shape_in(values: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in values.items() if key not in NOT_THE_SHAPE}
    return {key: _shape_in(x) if isinstance(x, dict) else x for key, x in kept.items()}


def _prompt_identity(config: Config, source: ModelSource, train: list[Prepared]) -> dict[str, Any]:
    """Collect what turns a row into a prompt. Its output will not do, as it may hold the date."""
    data, tools = config.data, [prepared.tools for prepared in train] or [[]]
    renderers = [Renderer(source.tokenizer, data, own) for own in tools]
    told = ("name", "description", "parameters")  # what else there is depends on transformers
    described = [[[tool["function"].get(key) for key in told] for tool in own] for own in tools]
    return {
        "data.prompt_template": _hash(_as_jinja_reads(data.prompt_template)),
        "data.system_prompt": _hash(data.system_prompt),
        "env.tools": _hash_by_source(described),
        "data.chat_template": _hash_by_source([_as_jinja_reads(x.template) for x in renderers]),
        "data.chat_template_args": data.chat_template_args,
        **({} if source.architecture.image_token is None else {"data.image_args": data.image_args}),
        "model.tokenizer": _hash(renderers[0].describe_tokenizer()),
    }


def _hash_by_source(values: list[Any]) -> str:
    """A value that all sources share is hashed once, as it is in the identity of older runs."""
    return _hash(values[0] if all(value == values[0] for value in values) else {"each": values})


def _as_jinja_reads(template: str | None) -> str:
    """Jinja takes all line endings for one, and drops the last, which a file usually has."""
    return re.sub(r"\r\n?", "\n", template or "").removesuffix("\n")


def _hash(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def stored_identity(folder: RunFolder) -> dict[str, Any]:
    """Return the identity with which the folder's run was last started."""
    return json.loads(folder.marker.read_text()).get("identity", {})


def is_of_first_release(folder: RunFolder) -> bool:
    """Say whether the folder's run reads its model and its data as the first release did."""
    if not folder.marker.exists():
        return False
    return "model.adapter" not in stored_identity(folder)


def resumes_first_release(folder: RunFolder) -> bool:
    """Say whether such a run has trained steps to keep. Without any, it starts as a new one."""
    return is_of_first_release(folder) and bool(checkpoints.latest_step(folder))


def first_change(folder: RunFolder, identity: dict[str, Any]) -> str | None:
    """Say how this identity differs from that of the folder's run, if it does.

    A key that the release which started the run did not store is not compared.
    """
    stored = UNLESS_STORED | json.loads(folder.marker.read_text())["identity"]
    for key, value in identity.items():
        if key in stored and value != stored[key]:
            return CHANGED_CONTENT.get(key, f"{key} was {stored[key]} and is now {value}")
    return None


def check_same_mode(config: Config, folder: RunFolder) -> None:
    """Refuse to go on with a supervised run as an RL run, or the other way round."""
    if not folder.marker.exists() or not (checkpoints.latest_step(folder) or folder.has_model()):
        return
    if (command := stored_identity(folder).get("mode", "train")) != config.mode.value:
        kind = "a supervised run" if command == "sft" else "an RL run"
        raise ConfigError(
            f"run.dir: {folder.root} holds {kind}. To go on with it, use: asyncrl {command} "
            f"{shlex.quote(str(folder.config))}\nTo start from its result, choose another run.dir, "
            f"and set model.path={folder.model}"
        )


def check_same(folder: RunFolder, identity: dict[str, Any]) -> None:
    """Raise `ConfigError` if the folder's run was started with another identity."""
    if change := first_change(folder, identity):
        raise ConfigError(
            f"Cannot resume {folder.root}: {change}, and that cannot change on resume. "
            "Set it back, or choose another run.dir. `asyncrl fork` allows other data and batches."
        )


def check_resume(config: Config, folder: RunFolder, identity: dict[str, Any]) -> int | None:
    """Return the step to resume from, or None for a fresh start."""
    step = checkpoints.latest_step(folder)
    if step is None:
        if folder.has_model():
            raise ConfigError(
                f"run.dir: {folder.root} holds a finished run whose checkpoints are gone, and "
                "starting over would replace its model. Put them back, or choose another."
            )
        if folder.first_version():
            raise ConfigError(
                f"run.dir: {folder.root} holds a fork whose checkpoints are gone, so it has no "
                "weights to start from. Put them back, or fork its parent again."
            )
        return None
    try:
        check_same(folder, identity)
    except ConfigError:
        # Nothing was trained, and the change may be the cure for what ended the run.
        if step == 0 and not checkpoints.path_of(folder, 0).is_symlink():
            return None
        raise
    counts = read_state(folder, step).scheduler
    claimed_steps = -(-(counts.admitted - counts.set_aside) // config.batch.prompts)
    claimed_steps += counts.first_step - 1
    if config.run.steps < claimed_steps:
        raise ConfigError(
            f"Cannot resume {folder.root} with run.steps={config.run.steps}: it has taken on "
            f"prompts for {claimed_steps} steps already."
        )
    verify(checkpoints.path_of(folder, step))
    return step
