"""Whether the optional packages that a run would use are there, in versions that we know."""

import importlib.metadata

from asyncrl.config import Config
from asyncrl.errors import ConfigError

RAY = "2.61."
TRANSFORMER_ENGINE = ((2, 21), (3,))  # from, and up to


def check_versions(config: Config) -> list[str]:
    """Returns warnings."""
    warnings = []
    if config.run.launcher == "ray":
        ray = _version_of("ray")
        if ray is None or not ray.startswith(RAY):
            found = f"Ray {ray}" if ray else "no Ray"
            raise ConfigError(
                f"The ray launcher needs Ray {RAY}x, and there is {found}. "
                "Install asyncrl's ray extra."
            )
    for package, extra, is_used in [
        ("wandb", "wandb", config.log.wandb_project),
        ("tensorboardX", "tensorboard", config.log.tensorboard),
    ]:
        if is_used and _version_of(package) is None:
            raise ConfigError(f"Logging to {extra} needs asyncrl's {extra} extra. Install it.")
    if engine := _version_of("transformer-engine"):
        numbers = tuple(int(part) for part in engine.split(".")[:2])
        if not TRANSFORMER_ENGINE[0] <= numbers < TRANSFORMER_ENGINE[1]:
            warnings.append(
                f"Transformer Engine {engine} is unsupported, and Megatron imports it. "
                "Install 2.21 or a later 2.x, or none."
            )
    elif config.learner.kernels == "transformer_engine":
        raise ConfigError("learner.kernels=transformer_engine, but asyncrl's te extra is missing.")
    return warnings


def _version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
