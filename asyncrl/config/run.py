"""These settings concern the whole run: its model, steps, checkpoints, faults and logs."""

from typing import Literal

from pydantic import (
    JsonValue,
)

from asyncrl.config.section import Section, setting

FastPath = Literal["attention", "head", "swiglu", "rope", "weight_gradient", "moe_permutation"]


class RunSettings(Section):
    dir: str | None = setting(
        None,
        "path",
        "The folder holds the run's checkpoints, metrics, logs and final model. Training resumes "
        "if the folder already has a checkpoint. If unset, a new folder is made under `runs/`.",
        min_length=1,
    )
    steps: int = setting(
        100,
        "steps",
        "The run ends after this many optimizer updates in total, counting those made before a "
        "resume.",
        ge=1,
    )
    seed: int = setting(
        0,
        "number",
        "The seed fixes the order of the training data, the engines' random numbers and the "
        "initial values of LoRA adapters.",
        ge=0,
        lt=2**31,
    )
    launcher: Literal["local", "ray"] = setting(
        "local",
        "choice",
        "The launcher starts the run's processes. `local` starts them all on this machine, and "
        "`ray` places them on a Ray cluster. A job from `asyncrl slurm` always uses `ray`.",
    )
    device: Literal["auto", "cpu", "cuda"] = setting(
        "auto",
        "choice",
        "The learner and the engines run on this kind of device. `auto` means `cuda` if a GPU is "
        "visible, if the run is submitted to Slurm or if `cluster.address` is set, and `cpu` "
        "otherwise.",
    )
    disable_fast_paths: list[FastPath] = setting(
        [],
        "names",
        "Each fused GPU kernel that is listed here is replaced with its plain, slower equivalent.",
    )


class ModelSettings(Section):
    path: str = setting(
        ...,
        "name or path",
        "Training starts from this model, which is a name on the Hugging Face Hub or a local "
        "folder in Hugging Face format. It may also be a PEFT adapter, which is merged into its "
        "base model.",
        min_length=1,
    )
    overrides: dict[str, JsonValue] = setting(
        {},
        "mapping",
        "These values replace those in the model's `config.json`, for the learner, the engines "
        "and the exported model alike.",
    )


class BatchSettings(Section):
    prompts: int = setting(
        32,
        "groups",
        "Each optimizer step trains on the responses to this many prompts, counted over all "
        "data-parallel ranks.",
        ge=1,
    )
    samples_per_prompt: int = setting(
        8,
        "responses",
        "The model samples this many responses to each prompt. They form one group, within which "
        "advantages are computed.",
        ge=1,
    )


class CheckpointSettings(Section):
    every_steps: int = setting(
        0,
        "steps",
        "A checkpoint is saved after each step whose number is a multiple of this. A value of 0 "
        "turns saving by steps off.",
        ge=0,
    )
    every_minutes: float = setting(
        15.0,
        "minutes",
        "A checkpoint is saved after the first step that ends this long after the previous save. "
        "A value of 0 turns saving by time off.",
        ge=0,
    )
    keep_last: int = setting(
        2,
        "checkpoints",
        "The run keeps this many of the newest checkpoints, and deletes older ones.",
        ge=1,
    )
    keep_best: bool = setting(
        True,
        "switch",
        "The run also keeps the checkpoint with the best evaluation score, however old it is.",
    )


class FaultSettings(Section):
    max_restarts: int = setting(
        5,
        "restarts",
        "Each replica may be restarted this many times, and the learner and the queue as many "
        "times between them. A restart stops counting once `faults.stall_s` has passed and the "
        "run is ten steps further. With 0, any fault ends the run.",
        ge=0,
    )
    max_repeats: int = setting(
        5,
        "count",
        "The run saves and fails after this many steps in a row with a non-finite gradient, or "
        "this many failed groups in a row. With `batch.prompts` above 10, the limit on groups "
        "grows with the batch, and about half of the recent groups must fail.",
        ge=1,
    )
    frozen_s: float = setting(
        30.0,
        "seconds",
        "A process that sends no heartbeat for this long counts as dead and is restarted. So does "
        "an SGLang server that owes an answer and stays silent and idle for this long.",
        ge=1,
    )
    stall_s: float = setting(
        600.0,
        "seconds",
        "A replica that has work but makes no progress for this long is restarted, and a run that "
        "makes no progress for this long fails. The limit must be longer than one micro-batch and "
        "one prefill.",
        ge=1,
    )
    start_s: float = setting(
        1800.0,
        "seconds",
        "Each process has this long to start and become ready, which includes loading the model "
        "and compiling kernels.",
        ge=1,
    )


class LogSettings(Section):
    wandb_project: str | None = setting(
        None,
        "name",
        "Metrics are logged to this wandb project, under the account that the `WANDB_*` "
        "environment variables choose. If unset, wandb is not used.",
        min_length=1,
    )
    tensorboard: bool = setting(
        False,
        "switch",
        "Metrics are logged for TensorBoard, to `tensorboard/` in the run's folder.",
    )
    routes: bool = setting(
        True,
        "switch",
        "With `learner.replay_routing`, each token's expert choices are saved with the responses "
        "in `samples/`, for `asyncrl replay`. They can take 30 times the space of everything else "
        "there.",
    )
