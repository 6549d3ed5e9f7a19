"""Preflight checks all that it can before a role starts, and writes nothing to the run's folder."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from msgspec import structs

from asyncrl.algo.load import check_algo
from asyncrl.config import Config
from asyncrl.config.algo import GROUP_ADVANTAGES
from asyncrl.config.schema import Mode
from asyncrl.errors import ConfigError
from asyncrl.launch.placement import check_local_gpus
from asyncrl.launch.preflight.columns import column_rules_of
from asyncrl.launch.preflight.curriculum import check_curriculum
from asyncrl.launch.preflight.memory import Memory, check_gpu_memory, estimate_memory
from asyncrl.launch.preflight.prompts import prepare_task
from asyncrl.launch.preflight.resolve import (
    new_name,
    resolve_device,
    resolve_names,
    resolve_sources,
)
from asyncrl.launch.preflight.resume import (
    check_resume,
    check_same_mode,
    identity_of,
    resumes_first_release,
)
from asyncrl.launch.preflight.route import check_parity, for_images, layers_wanted, with_route
from asyncrl.launch.preflight.sections import check_rewards, doubts_about_sections
from asyncrl.launch.preflight.sglang_server import check_sglang_server
from asyncrl.launch.preflight.supervised import prepare_supervised, unused_settings
from asyncrl.launch.preflight.teachers import check_teachers
from asyncrl.launch.preflight.versions import check_versions, has_own_packages
from asyncrl.learner.check import check_learner
from asyncrl.models.architecture import family_of
from asyncrl.models.companions import open_companions
from asyncrl.models.source import (
    ModelSource,
    check_weights,
    fetch_weights,
    has_weights,
    open_source,
)
from asyncrl.records import changes
from asyncrl.records.folder import RunFolder
from asyncrl.role import ModelFacts
from asyncrl.rollout.engines import check_reports_streams
from asyncrl.rollout.engines.sglang.model_options import check_takes_images
from asyncrl.tasks.data.prepare import Prepared

# With "check" and "submit", the run may be meant for other machines than this one.
Purpose = Literal["train", "eval", "check", "submit"]


@dataclass(frozen=True)
class CheckedRun:
    """A checked run holds all that preflight found out, and is ready to be started."""

    config: Config  # frozen, with nothing left to default
    folder: RunFolder
    source: ModelSource
    model: ModelFacts
    train: list[Prepared]
    eval: list[Prepared]
    identity: dict[str, Any]
    resume_step: int | None
    warnings: list[str]
    memory: Memory
    miniature: Any  # The learner checks itself on this small copy of the model.


def preflight(
    given: Config, purpose: Purpose = "train", parent: RunFolder | None = None
) -> CheckedRun:
    """Raise `ConfigError` with the first thing that is wrong. Cheap checks come first.

    A fork that has no folder yet reads its model and its data as its `parent` does.
    """
    config = _for_evaluation(given) if purpose == "eval" else resolve_names(given)
    warnings = unused_settings(config) + _check_devices(config, purpose)
    folder = RunFolder(str(config.run.dir))
    folder.check_usable()
    check_same_mode(config, folder)
    if not given._is_a_runs_own and (kept := changes.kept_values(folder, config)):
        notes = [f"{key} stays {value}, as asyncrl set left it." for key, value in kept.items()]
        try:
            config, warnings = changes.changed(config, kept), warnings + notes
        except ConfigError as error:
            advice = f"To change that, resume from {folder.config}."
            raise ConfigError(" ".join([str(error), *notes, advice])) from None
    config.freeze()
    rewards = [] if config.is_supervised else check_rewards(config)
    warnings += doubts_about_sections(config)
    # An evaluation of a run's config has a folder of its own, but reads the data as that run does.
    rules = column_rules_of(parent or RunFolder(Path(given.run.dir or folder.root).expanduser()))

    began = parent or folder
    source = open_source(config.model, resumes_first_release(began), layers_wanted(config, began))
    check_algo(config, source.architecture)
    task = None
    if config.is_supervised:
        task = prepare_supervised(config, source)
    elif source.architecture.image_token is not None:  # Its route depends on the data.
        task = prepare_task(config, source, rules, rewards)
        if task.trains_on_images:
            source = for_images(config, source)
    config = with_route(config, source, given)
    warnings += source.notes
    if not has_own_packages(config, purpose):
        imports = purpose in ("train", "eval")
        warnings += check_versions(config, imports, may_lack=purpose == "check")
    if config.mode.trains:
        warnings += check_learner(config, source.architecture)
        check_reports_streams(config)
    if config.replicas:
        warnings += _check_rollout(config, source, purpose)
    task = task or prepare_task(config, source, rules, rewards)
    warnings += task.warnings
    if task.has_images and config.rollout.engine == "sglang":
        check_takes_images(source.hf_config.model_type)
    is_centred = config.algo.method.advantage in GROUP_ADVANTAGES and not config.distils
    if config.batch.samples_per_prompt == 1 and config.mode is Mode.TRAIN and is_centred:
        warnings.append("With batch.samples_per_prompt=1 every advantage is 0: nothing is learnt.")

    prompt = config.data.max_prompt_tokens or task.model.longest_prompt
    memory = estimate_memory(config, source.architecture, prompt)
    warnings += check_gpu_memory(config, memory, _own_gpu_memory(config, purpose))

    teachers, doubts = check_teachers(config, source, task, purpose)
    warnings += doubts
    if purpose != "check":
        source = fetch_weights(config.model, source)
    elif has_weights(source):
        source = check_weights(config.model, source)
    else:
        warnings.append(f"The weights of {config.model.path} are not here, and so are not checked.")
    warnings += source.warnings
    if source.architecture != task.model.architecture:  # its weights have untied its embeddings
        memory = estimate_memory(config, source.architecture, prompt)
    model = structs.replace(
        task.model,
        architecture=source.architecture,
        stored=source.weights,
        teachers=teachers,
        companions=open_companions(config, source, downloads=purpose != "check"),
        has_images=task.has_images,
        trains_on_images=task.trains_on_images,
    )
    parity = check_parity(config, source, model)
    model = structs.replace(model, engine_attention=parity.engine_attention)
    warnings += parity.warnings
    identity = identity_of(config, source, task.train)
    step = check_resume(config, folder, identity)
    warnings += check_curriculum(config, task.train, folder, step)
    return CheckedRun(
        config,
        folder,
        source,
        model,
        task.train,
        task.eval,
        identity,
        step,
        warnings,
        memory,
        parity.miniature,
    )


def _for_evaluation(given: Config) -> Config:
    config = resolve_names(given, data=False).in_mode(Mode.EVALUATE)
    if config.data.eval is None:
        raise ConfigError("Set data.eval to the prompts to evaluate on.")
    resolve_sources(config, "eval")
    config.eval.every_steps, config.eval.target = 1, None
    config.weights.transport = "staged"  # there is no learner to broadcast
    if RunFolder(str(config.run.dir)).marker.exists():  # its records stay as they are
        config.run.dir = str(Path(str(config.run.dir)) / "evaluations" / new_name())
    return config


def _check_devices(config: Config, purpose: Purpose) -> list[str]:
    gpus = 0 if config.run.device == "cpu" else _count_gpus()
    was_auto = config.run.device == "auto"
    resolve_device(config, gpus > 0 or purpose == "submit" or config.cluster.address is not None)
    if config.run.launcher == "local":
        if config.cluster.address is not None:
            raise ConfigError("cluster.address is set, but run.launcher is not ray.")
        try:
            check_local_gpus(config, config.replicas, gpus)
        except ConfigError as error:
            if purpose != "check":
                raise
            return [f"On this machine: {error}"]
    if was_auto and config.run.device == "cpu" and os.environ.get("SLURM_GPUS_ON_NODE"):
        return ["Slurm gave this job GPUs, but torch sees none, so it runs on the CPU."]
    return []


def _count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def _own_gpu_memory(config: Config, purpose: Purpose) -> int | None:
    """Return the memory of this machine's first GPU, if the run will use that GPU."""
    import torch

    is_here = config.run.launcher == "local" or purpose in ("train", "eval")
    if config.run.device == "cuda" and is_here and not config.cluster.address and _count_gpus():
        return torch.cuda.get_device_properties(0).total_memory
    return None


def _check_rollout(config: Config, source: ModelSource, purpose: Purpose) -> list[str]:
    rollout = config.rollout
    if rollout.engine == "sglang":
        warnings = check_sglang_server(config, source, purpose)
        if config.weights.transport == "collective" and config.run.device == "cuda":
            warnings.append(
                "weights.transport=collective has never run on NCCL. There, a replica that dies "
                "can take the learner with it, and pipeline stages wait for each broadcast. "
                "Prefer weights.transport=staged."
            )
        return warnings
    if not family_of(source.architecture).has_embedded_engine:
        raise ConfigError(
            f"The embedded engine cannot run a {source.architecture.family} model. "
            "Set rollout.engine=sglang."
        )
    if rollout.tensor_parallel > 1:
        raise ConfigError("rollout.tensor_parallel above 1 needs rollout.engine=sglang.")
    if config.weights.transport == "collective":
        raise ConfigError("weights.transport=collective needs rollout.engine=sglang.")
    if rollout.sglang_args:
        raise ConfigError("rollout.sglang_args is set, but rollout.engine is not sglang.")
    return []
