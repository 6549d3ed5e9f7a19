"""Whether the learner can take a layout and its options, found out before any rank starts."""

import importlib.metadata
import subprocess
import sys

import msgspec

from asyncrl.config import Config
from asyncrl.errors import ConfigError
from asyncrl.models.architecture import Architecture, check_tensor_parallel

TESTED_VERSIONS = ("0.16.1", "0.19.")
TIMEOUT_S = 600


def check_learner(config: Config, model: Architecture) -> list[str]:
    """Raise if the ranks could not start. Returns warnings."""
    settings = config.learner
    check_tensor_parallel(model, "learner.tensor_parallel", settings.tensor_parallel)
    sets_stages = any(key.startswith("num_layers_in_") for key in settings.megatron_args)
    if model.layers % settings.pipeline_parallel and not sets_stages:
        fitting = [size for size in range(1, model.layers + 1) if model.layers % size == 0]
        raise ConfigError(
            f"learner.pipeline_parallel={settings.pipeline_parallel} does not divide the model's "
            f"{model.layers} layers. These do: {', '.join(map(str, fitting))}."
        )
    if settings.megatron_args:
        _check_megatron_args(config, model)
    version = importlib.metadata.version("megatron-core")
    if not version.startswith(TESTED_VERSIONS):
        return [f"megatron-core {version} is untested; asyncrl is made for 0.16.1 and 0.19."]
    return []


def _check_megatron_args(config: Config, model: Architecture) -> None:
    # In a process of its own, because Megatron on a CPU patches torch, and the caller may use it.
    result = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=msgspec.json.encode([config.model_dump_json(), model]),
        capture_output=True,
        timeout=TIMEOUT_S,
    )
    if result.returncode:
        raise ConfigError(result.stderr.decode().strip().rpartition("\n")[2])


def _build_options() -> None:
    from asyncrl.learner.setup import prepare_megatron

    text, model = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[str, Architecture])
    config = Config.model_validate_json(text)
    prepare_megatron(config.run.device)
    from asyncrl.learner.options import megatron_options

    try:
        megatron_options(config, model)
    except ConfigError as error:
        sys.exit(" ".join(str(error).split()))


if __name__ == "__main__":
    _build_options()
