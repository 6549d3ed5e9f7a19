"""These settings describe the learner: its layout, its optimizer and LoRA."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    JsonValue,
)

from asyncrl.config.section import Section, setting

Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Beta = Annotated[float, Field(ge=0, lt=1)]


class LearnerSettings(Section):
    tensor_parallel: int = setting(
        1, "ranks", "Tensor parallelism splits each layer over this many GPUs.", ge=1
    )
    pipeline_parallel: int = setting(
        1,
        "stages",
        "Pipeline parallelism splits the layers into this many stages, each on its own GPUs.",
        ge=1,
    )
    data_parallel: int = setting(
        1,
        "copies",
        "Data parallelism divides each step's micro-batches among this many copies of the model.",
        ge=1,
    )
    context_parallel: int = setting(
        1,
        "ranks",
        "Context parallelism splits the tokens of each micro-batch over this many GPUs.",
        ge=1,
    )
    expert_parallel: int = setting(
        1,
        "ranks",
        "Expert parallelism splits a mixture-of-experts model's experts over this many ranks of a "
        "pipeline stage. It uses the stage's existing ranks, so it needs no more GPUs.",
        ge=1,
    )
    dtype: Dtype = setting(
        "auto",
        "choice",
        "The learner's forward and backward passes run in this precision. `auto` means bfloat16 "
        "on a GPU and float32 on a CPU. Logits, summed gradients and the optimizer's state are "
        "always float32.",
    )
    layers: Literal["auto", "megatron", "transformers"] = setting(
        "auto",
        "choice",
        "The learner trains Megatron's layers, which can be split over GPUs, or the model as "
        "transformers builds it, which has data parallelism only. `auto` means Megatron's layers "
        "if asyncrl has them for the model and the prompts have no images.",
    )
    freeze_vision: bool = setting(
        False,
        "switch",
        "The vision tower of a model that takes images is not trained, which saves its backward "
        "pass and its optimizer state.",
    )
    kernels: Literal["auto", "torch", "transformer_engine"] = setting(
        "auto",
        "choice",
        "The learner builds its layers from plain PyTorch or from Transformer Engine. `auto` "
        "means Transformer Engine if it is installed, the run is on GPUs and LoRA is off.",
    )
    lr: float = setting(
        1e-6, "number", "AdamW uses this learning rate at the peak of the schedule.", ge=0
    )
    warmup_steps: int = setting(
        0, "steps", "The learning rate rises linearly to `learner.lr` over this many steps.", ge=0
    )
    lr_schedule: Literal["constant", "linear", "cosine"] = setting(
        "constant",
        "choice",
        "After the warm-up, the learning rate stays constant, or decays along a line or a cosine "
        "until `learner.schedule_steps`.",
    )
    schedule_steps: int | None = setting(
        None,
        "steps",
        "The learning-rate schedule lasts this many steps, including the warm-up. If unset, it "
        "lasts `run.steps`.",
        ge=1,
    )
    min_lr_ratio: float = setting(
        0.0,
        "fraction",
        "A linear or cosine schedule decays to this fraction of `learner.lr`.",
        ge=0,
        le=1,
    )
    betas: tuple[Beta, Beta] = setting(
        (0.9, 0.999), "pair", "AdamW uses these two decay rates, for its first and second moments."
    )
    weight_decay: float = setting(
        0.0,
        "number",
        "AdamW applies this decoupled weight decay to all weights except norms and biases.",
        ge=0,
    )
    max_grad_norm: float = setting(
        1.0,
        "number",
        "The gradient is clipped to this global norm. A value of 0 turns clipping off.",
        ge=0,
    )
    micro_batch_tokens: int = setting(
        4096,
        "tokens",
        "Sequences are packed into micro-batches of up to this many tokens, each of which gets "
        "one forward and backward pass. A longer sequence gets a micro-batch to itself. Lower "
        "this limit if the learner runs out of memory.",
        ge=1,
    )
    share_prefixes: bool = setting(
        True,
        "switch",
        "Within a micro-batch, a prefix that several sequences share, such as a group's prompt, "
        "is computed only once. The gradient is the same either way.",
    )
    replay_routing: bool = setting(
        False,
        "switch",
        "In a mixture-of-experts model, the learner sends each token to the experts that SGLang "
        "chose for it while sampling. Routing replay needs `rollout.engine=sglang`, and turns "
        "prefix sharing off.",
    )
    megatron_args: dict[str, JsonValue] = setting(
        {},
        "mapping",
        "These options are passed to Megatron-Core, such as `use_distributed_optimizer: true`. "
        "Options that could change the model or the gradient are refused.",
    )

    @property
    def ranks(self) -> int:
        copy = self.tensor_parallel * self.context_parallel * self.pipeline_parallel
        return copy * self.data_parallel


class LoraSettings(Section):
    rank: int = setting(
        0,
        "number",
        "The learner freezes the model and trains LoRA adapters of this rank. A rank of 0 turns "
        "LoRA off, so all weights are trained.",
        ge=0,
    )
    alpha: float = setting(
        32.0, "number", "Each adapter's output is multiplied by `lora.alpha` / `lora.rank`.", gt=0
    )
