"""A miniature keeps a config's layout, engine and launcher, around a shrunk random model."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from asyncrl.commands.doctor import reward
from asyncrl.config import Config, load_config
from asyncrl.config.distillation import teacher_servers, teachers_of
from asyncrl.config.teacher import is_served
from asyncrl.models import miniature
from asyncrl.models.shrinking import Shrinking
from asyncrl.models.source import ModelSource, save_model_files

KEPT_SECTIONS = {"run", "rollout", "learner", "lora", "algo", "critic", "weights", "faults"}
KEPT_SECTIONS |= {"cluster"}
GROUP_SIZE, NEW_TOKENS = 4, 12


def make_miniature(config: Config, source: ModelSource, folder: Path) -> Config:
    """Write the model and a few prompts into the folder, and return the settings of their run."""
    _write_models(config, source, folder)
    prompts = max(2, config.rollout.replicas, config.learner.data_parallel)
    rows = [json.dumps({"prompt": f"Count on from {number}:"}) + "\n" for number in range(prompts)]
    (folder / "prompts.jsonl").write_text("".join(rows))

    settings = config.model_dump(mode="json", include=KEPT_SECTIONS)
    settings["run"] |= {"dir": str(folder / "run")}
    # A replica has room for only one group, so that every replica has to sample.
    settings["rollout"] |= {"max_new_tokens": NEW_TOKENS, "max_running": GROUP_SIZE}
    # At this learning rate, a replica that missed an update shows it in its log-probabilities.
    settings["learner"] |= {"lr": 3e-3, "warmup_steps": 0, "lr_schedule": "constant"}
    for key in ("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"):
        settings["learner"]["megatron_args"].pop(key, None)
    if settings["learner"]["megatron_args"].get("recompute_num_layers"):
        settings["learner"]["megatron_args"]["recompute_num_layers"] = 1
    _replace_other_models(config, settings, str(folder / "other"))
    settings["faults"] |= {"max_restarts": 0}
    settings |= {
        "model": {"path": str(folder / "model")},
        "data": {
            "train": str(folder / "prompts.jsonl"),
            "chat_template": config.data.chat_template,
        },
        "reward": {"fn": reward.__file__},
        "batch": {"prompts": prompts, "samples_per_prompt": GROUP_SIZE},
        "staleness": {"max_lag": 0},
    }
    return load_config(settings)


def about_other_models(config: Config) -> str:
    """Say what the rehearsal has in place of the run's other models, if the run has any."""
    sentences = []
    if replaced := _replaced(config):
        sentences.append(
            f"A second shrunk model stands in for {' and '.join(replaced)}. The real weights, "
            "and whether a teacher fits its devices, are not tested."
        )
    if not all(map(is_served, teachers_of(config))):
        sentences.append("A teacher at a URL is not asked. asyncrl check asks it.")
    return " ".join(sentences)


def _replaced(config: Config) -> list[str]:
    """Name the models beside the policy that the run loads."""
    names = [key for key in ("algo.reference", "critic.path") if config.value_of(key)]
    return names + ["the teacher"] * bool(teacher_servers(config))


def _replace_other_models(config: Config, settings: dict[str, Any], other: str) -> None:
    algo, critic = settings["algo"], settings["critic"]
    algo["reference"], critic["path"] = algo["reference"] and other, critic["path"] and other
    critic["warmup_steps"] = 0  # The policy has to change, so that there is something to publish.
    algo["teacher"] = other if teacher_servers(config) else None
    if algo["teacher"]:  # The shrunk model has the policy's heads, which fit a replica's ranks.
        ranks = math.gcd(config.teacher.tensor_parallel, config.rollout.tensor_parallel)
        settings["teacher"] = config.teacher.model_dump(mode="json") | {"tensor_parallel": ranks}
    else:  # Without a teacher, the reward is the only signal.
        del algo["teacher_coef"]
        if algo["advantage"] == "none":
            algo["advantage"] = "grpo"


def _write_models(config: Config, source: ModelSource, folder: Path) -> None:
    """Write a shrunk model with the same heads, experts and vocabulary, so the same layouts fit."""
    learner = config.learner
    shrinking = Shrinking(
        layers=max(2, learner.pipeline_parallel),
        ranks=math.lcm(learner.tensor_parallel, config.rollout.tensor_parallel),
        alignment=64 if config.run.device == "cuda" else 8,
        keeps_vocabulary=True,
    )
    model = miniature.make_miniature(source.hf_config, source.architecture, shrinking)
    for name in ["model", "other"] if _replaced(config) else ["model"]:
        if name == "other":  # A teacher that equals the policy would give it no gradient.
            model.get_input_embeddings().weight.data.neg_()
        save_model_files(replace(source, hf_config=model.config), folder / name)
        miniature.save_weights(model, folder / name, getattr(torch, learner.dtype))
