"""This module finds the folders that `model.path` stands for, on the disk or on Hugging Face."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from asyncrl.errors import ConfigError
from asyncrl.models.adapter import read_options, refusal
from asyncrl.models.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, INDEX


@dataclass(frozen=True)
class ModelFolders:
    """This record says where a model's config and weights lie, and where its adapter does."""

    base: Path
    base_name: str  # This is the path or the hub's name by which the base was found.
    base_revision: str | None = None
    adapter: Path | None = None

    def first_with(self, *names: str) -> Path:
        """Return the adapter's folder if it has one of these files, and otherwise the base's."""
        if self.adapter and any((self.adapter / name).exists() for name in names):
            return self.adapter
        return self.base


def locate_model(path: str, patterns: list[str]) -> ModelFolders:
    """Find the model, and an adapter's base. Only files that match `patterns` are downloaded."""
    folder = locate(path, [*patterns, ADAPTER_CONFIG])
    if not (folder / ADAPTER_CONFIG).exists():
        return ModelFolders(folder, path)
    options = read_options(folder)
    # As in transformers, an adapter on the hub always takes the base that it names.
    if Path(path).expanduser().is_dir() and _holds_a_model(folder):
        return ModelFolders(folder, str(folder), adapter=folder)
    name, revision = options.get("base_model_name_or_path"), options.get("revision")
    if not name or not isinstance(name, str):
        raise refusal(folder, "has no weights beside it, and no base_model_name_or_path")
    try:
        base = locate(name, patterns, revision)
    except ConfigError as error:
        reason = str(error).removeprefix("model.path: ").rstrip(".")
        advice = f"Correct base_model_name_or_path in its {ADAPTER_CONFIG}"
        raise refusal(folder, f"needs its base model, but {reason}. {advice}") from None
    if (base / ADAPTER_CONFIG).exists() and not (base / "config.json").exists():
        raise refusal(folder, f"names {name} as its base, which is only another adapter")
    if Path(name).expanduser().is_dir():
        return ModelFolders(base, str(base), adapter=folder)
    return ModelFolders(base, name, revision, folder)


def locate(path: str, patterns: list[str], revision: str | None = None) -> Path:
    """Return a local folder as it is, or download the files of a model that match `patterns`."""
    local = Path(path).expanduser()
    if local.is_dir():
        _refuse_checkpoint(local.absolute())
        return local.absolute()
    if local.exists() or path.startswith((".", "/", "~")) or path.count("/") > 1:
        raise ConfigError(f"model.path: there is no folder {path}.")

    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(path, allow_patterns=patterns, revision=revision))
    except Exception as error:
        reason = str(error).strip().splitlines()[0]
        raise ConfigError(
            f"model.path: {path} is not a folder, and Hugging Face did not provide it: {reason}"
        ) from None


def _holds_a_model(folder: Path) -> bool:
    """Some trainers save the base's config beside an adapter, without the base's weights."""
    weights = {*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")}
    has_weights = bool(weights - {folder / ADAPTER_WEIGHTS})
    is_sharded_here = (folder / INDEX).exists() and folder.parent.name != "snapshots"
    return (folder / "config.json").exists() and (has_weights or is_sharded_here)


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
