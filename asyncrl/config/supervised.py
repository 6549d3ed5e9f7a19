"""Supervised training takes any config. This module sets apart the settings that it cannot use."""

from typing import Any

from pydantic_core import to_jsonable_python

from asyncrl.config.schema import Config, all_settings

USED_SECTIONS = (
    *("run", "model", "data", "batch", "learner", "lora"),
    *("checkpoint", "eval", "log", "faults", "cluster", "slurm"),
)
SAMPLING = ("temperature", "top_p", "samples", "max_new_tokens")
UNUSED_KEYS = (
    *("data.sampler", "data.max_prompt_tokens", "data.image_args", "batch.samples_per_prompt"),
    *("learner.replay_routing", "log.routes", "eval.pass_score", "eval.target"),
    *(f"eval.{name}" for name in SAMPLING),
)
UNUSED_IN_A_SOURCE = ("reward", "env", "teacher", *SAMPLING)
# With these values and an advantage of 1, the default policy gradient is the cross-entropy.
FIXED: dict[str, Any] = {
    "algo.correction": "none",
    "batch.samples_per_prompt": 1,
    "rollout.temperature": 1.0,
    "rollout.max_new_tokens": 1,  # Estimates of memory add this to the longest row.
}


def is_unused(key: str) -> bool:
    """Say whether supervised training has no use for a setting, given by its dotted name."""
    section = key.partition(".")[0]
    return key in UNUSED_KEYS or (section in Config.model_fields and section not in USED_SECTIONS)


def take_unused(settings: dict[str, Any]) -> list[str]:
    """Remove the unused keys from nested settings, and name those that were not at a default."""
    defaults = {key: to_jsonable_python(x.default) for key, x in _optional_settings().items()}
    named = []
    for section, values in settings.items():
        for name in list(values) if isinstance(values, dict) else []:
            if is_unused(key := f"{section}.{name}"):
                value = values.pop(name)
                named += [key] * (value not in (defaults.get(key), FIXED.get(key), None))
    for kind in ("train", "eval"):
        sources = settings["data"].get(kind) if isinstance(settings["data"], dict) else None
        for place, source in enumerate(sources if isinstance(sources, list) else []):
            for name in UNUSED_IN_A_SOURCE if isinstance(source, dict) else ():
                if source.pop(name, None) is not None:
                    named.append(f"data.{kind}.{place}.{name}")
    return named


def put_fixed(settings: dict[str, Any]) -> None:
    """Give nested settings the values that make the learner's loss the cross-entropy."""
    for key, value in FIXED.items():
        section, name = key.split(".")
        if isinstance(settings[section], dict):  # Validation refuses anything else.
            settings[section][name] = value


def _optional_settings() -> dict[str, Any]:
    return {key: field for key, field in all_settings().items() if not field.is_required()}
