"""A miniature keeps a config's layout, engine and launcher, around a shrunk random model."""

import json
import math
from dataclasses import replace
from pathlib import Path

import torch

from asyncrl.commands.doctor import reward
from asyncrl.config import Config, load_config
from asyncrl.models import miniature
from asyncrl.models.shrinking import Shrinking
from asyncrl.models.source import ModelSource, save_model_files

KEPT_SECTIONS = {"run", "rollout", "learner", "lora", "algo", "weights", "faults", "cluster"}
GROUP_SIZE, NEW_TOKENS = 4, 12


def make_miniature(config: Config, source: ModelSource, folder: Path) -> Config:
    """Write the model and a few prompts into the folder, and return the settings of their run."""
    _write_model(config, source, folder / "model")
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


def _write_model(config: Config, source: ModelSource, folder: Path) -> None:
    """Write a shrunk model with the same heads, experts and vocabulary, so the same layouts fit."""
    learner = config.learner
    shrinking = Shrinking(
        layers=max(2, learner.pipeline_parallel),
        ranks=math.lcm(learner.tensor_parallel, config.rollout.tensor_parallel),
        alignment=64 if config.run.device == "cuda" else 8,
        keeps_vocabulary=True,
    )
    model = miniature.make_miniature(source.hf_config, source.architecture, shrinking)
    save_model_files(replace(source, hf_config=model.config), folder)
    miniature.save_weights(model, folder, getattr(torch, learner.dtype))
