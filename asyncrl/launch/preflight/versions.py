"""This module checks that a run's optional packages are there, in versions that we know."""

import importlib.metadata
import subprocess
import sys

from asyncrl.config import Config
from asyncrl.errors import ConfigError

RAY = "2.61."
TRANSFORMER_ENGINE = ((2, 21), (3,))  # from, and up to
IMPORT_TIMEOUT_S = 600


def has_own_packages(config: Config, purpose: str) -> bool:
    """A container has its own packages, which the job checks when it starts."""
    return config.slurm.image is not None and purpose in ("check", "submit")


def check_versions(config: Config, imports: bool, may_lack: bool = False) -> list[str]:
    """Return warnings. With `imports`, this machine must be able to load the GPU's libraries.

    With `may_lack`, a package that the run needs and this machine lacks is only a warning.
    """
    missing = _missing_packages(config)
    if missing and not may_lack:
        raise ConfigError(missing[0])
    warnings = [f"On this machine: {problem}" for problem in missing]
    if engine := _version_of("transformer-engine"):
        numbers = tuple(int(part) for part in engine.split(".")[:2])
        if not TRANSFORMER_ENGINE[0] <= numbers < TRANSFORMER_ENGINE[1]:
            warnings.append(
                f"Transformer Engine {engine} is unsupported, and Megatron imports it. "
                "Install 2.21 or a later 2.x, or none."
            )
        on_gpu = config.run.device == "cuda" and config.mode.trains and not config.cluster.address
        if imports and on_gpu and (reason := import_error("transformer_engine.pytorch")):
            raise ConfigError(
                f"Transformer Engine {engine} does not load ({reason}), and Megatron imports it "
                "whatever learner.kernels says. Version 2.21 needs the cuBLAS that comes with "
                "torch 2.15. Install both, or uninstall Transformer Engine."
            )
    return warnings


def _missing_packages(config: Config) -> list[str]:
    missing = []
    if config.run.launcher == "ray":
        ray = _version_of("ray")
        if ray is None or not ray.startswith(RAY):
            found = f"Ray {ray}" if ray else "no Ray"
            missing.append(
                f"The ray launcher needs Ray {RAY}x, and there is {found}. "
                "Install asyncrl's ray extra."
            )
    for package, extra, is_used in [
        ("wandb", "wandb", config.log.wandb_project),
        ("tensorboardX", "tensorboard", config.log.tensorboard),
    ]:
        if is_used and _version_of(package) is None:
            missing.append(f"Logging to {extra} needs asyncrl's {extra} extra. Install it.")
    if any(task.env.mcp for task in config.tasks()) and _version_of("mcp") is None:
        missing.append("env.mcp needs asyncrl's mcp extra. Install it.")
    if config.learner.kernels == "transformer_engine" and not _version_of("transformer-engine"):
        missing.append("learner.kernels=transformer_engine, but asyncrl's te extra is missing.")
    return missing


def import_error(*modules: str) -> str | None:
    """Return the last line of the error of an import, which runs apart because it may crash."""
    command = [sys.executable, "-P", "-c", f"import {', '.join(modules)}"]
    try:
        result = subprocess.run(command, capture_output=True, timeout=IMPORT_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return f"the import took more than {IMPORT_TIMEOUT_S} s"
    last_line = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return (last_line or f"exit code {result.returncode}") if result.returncode else None


def _version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
