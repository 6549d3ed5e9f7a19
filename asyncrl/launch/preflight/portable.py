"""A Slurm job's nodes may have no internet, so this module makes every name a local path."""

import contextlib
import os
import re
from pathlib import Path

from asyncrl.config import Config
from asyncrl.config.distillation import rename_teachers, teacher_servers
from asyncrl.config.task import DataSource, EvalSet, TrainSource
from asyncrl.errors import ConfigError
from asyncrl.launch.preflight import CheckedRun, preflight
from asyncrl.launch.preflight.hosts import host_needs
from asyncrl.launch.preflight.resolve import resolve_device, resolve_names, resolve_sources
from asyncrl.launch.slurm.script import texts_that_may_be_paths
from asyncrl.models.folder import ADAPTER_CONFIG
from asyncrl.models.source import open_architecture
from asyncrl.records.files import replace_folder
from asyncrl.tasks.data.files import is_on_hub, load_from_hub

CONFIG_FILES = ("config.json", ADAPTER_CONFIG)


def for_printing(given: Config) -> tuple[Config, list[str]]:
    """Return a job's settings, and warnings about what is not on the disk. Fetch nothing."""
    config, warnings = for_a_job(given), []
    functions = [re.fullmatch(r"(/.*\.py):\w+", x) for x in texts_that_may_be_paths(config)]
    code_files = sorted({function[1] for function in functions if function})
    warnings += [f"There is no file {file}." for file in code_files if not os.path.isfile(file)]
    for key in ("train", "eval"):
        try:
            resolve_sources(config, key)
        except ConfigError as error:
            warnings.append(str(error))
    if not Path(config.model.path).is_dir():
        from huggingface_hub import try_to_load_from_cache

        with contextlib.suppress(ValueError):  # not a model's name
            cached = [try_to_load_from_cache(config.model.path, name) for name in CONFIG_FILES]
            if file := next((each for each in cached if isinstance(each, str)), None):
                config.model.path = str(Path(file).parent)
    rename_teachers(config, _cached_teacher)
    sources = config.data.train_sources() + config.data.eval_sets(config.eval)
    absent = [source.path for source in sources if is_on_hub(source.path)]
    absent += [] if Path(config.model.path).is_dir() else [config.model.path]
    absent += [name for name in dict.fromkeys(teacher_servers(config)) if not Path(name).is_dir()]
    hint = "is not on the disk, and the job downloads nothing. --submit fetches it first."
    return config, warnings + [f"{name} {hint}" for name in absent]


def _cached_teacher(teacher: str) -> str:
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):  # A folder or a URL is not a model's name.
        if isinstance(file := try_to_load_from_cache(teacher, "config.json"), str):
            return str(Path(file).parent)
    return teacher


def host_memory_of(config: Config) -> int | None:
    """Estimate a node's memory, unless it holds reward models or the config is not here."""
    has_reward_model = any(x.fn == "model" for task in config.tasks() for x in task.reward.terms())
    if has_reward_model or not (Path(config.model.path) / "config.json").exists():
        return None
    on_nodes = config.model_copy(deep=True)
    resolve_device(on_nodes, has_gpus=True)
    return host_needs(on_nodes, open_architecture(config.model, config.learner.layers)).memory


def for_submitting(given: Config) -> tuple[Config, CheckedRun]:
    """Check the run, fetch its model and data, and return settings that name them on the disk."""
    config = for_a_job(given)
    resolve_sources(config, "train", "eval")
    checked = preflight(config, purpose="submit")
    config.model.path = str(checked.source.folder)
    folders = {name: facts.folder for name, facts in checked.model.teachers.items()}
    rename_teachers(config, lambda teacher: folders.get(teacher) or teacher)
    data, folder = config.data, checked.folder.datasets
    if isinstance(data.train, str) and is_on_hub(data.train):
        data.train = [TrainSource(path=data.train)]
    if isinstance(data.eval, str) and is_on_hub(data.eval):
        data.eval = [EvalSet(path=data.eval)]
    for sources, held_out in ((data.train, False), (data.eval, True)):
        for source in sources if isinstance(sources, list) else []:
            if is_on_hub(source.path):
                _save_dataset(source, held_out, folder)
    return config, checked


def for_a_job(given: Config) -> Config:
    """Return a copy of the settings for a job, which brings up its own Ray."""
    config = resolve_names(given, data=False)
    config.run.launcher = "ray"
    if config.cluster.address is not None:
        raise ConfigError("cluster.address cannot be set: a Slurm job brings up its own Ray.")
    if config.rollout.engine == "sglang" and config.slurm.image is None:
        inherited = os.environ.get("ASYNCRL_SGLANG_PYTHON")
        config.rollout.sglang_python = config.rollout.sglang_python or inherited
    return config


def _save_dataset(source: DataSource, held_out: bool, folder: Path) -> None:
    target = (
        folder / f"{'eval' if held_out else 'train'}-{re.sub(r'[^A-Za-z0-9.]', '-', source.path)}"
    )
    if not target.exists():
        draft = target.with_name(f".{target.name}")
        load_from_hub(source.path, held_out).save_to_disk(draft)
        replace_folder(draft, target)
    source.name, source.path = source.label, str(target)
