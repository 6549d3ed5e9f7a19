"""This module declares the settings, from whose units and meanings their page is generated."""

from enum import Enum
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    PrivateAttr,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from asyncrl.config.algo import AlgoSettings
from asyncrl.config.cluster import ClusterSettings, SlurmSettings
from asyncrl.config.section import Section, setting
from asyncrl.config.task import (
    DataSettings,
    EnvSettings,
    EvalSettings,
    FilterSettings,
    RewardSettings,
)

Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Overdue = Literal["wait", "split", "drop", "allow"]
Lead = int | Literal["auto"]
FastPath = Literal["attention", "head", "swiglu", "rope", "weight_gradient", "moe_permutation"]
Beta = Annotated[float, Field(ge=0, lt=1)]


class Mode(Enum):
    """The mode says what a run does. The command chooses it, so it is not a setting."""

    TRAIN = "train"
    EVALUATE = "evaluate"  # `asyncrl eval`: no learner starts, and the model's files are published


class RunSettings(Section):
    dir: str | None = setting(
        None, "path", "The run's folder. Unset: a new one under `runs/`.", min_length=1
    )
    steps: int = setting(100, "steps", "Optimizer updates in the whole run.", ge=1)
    seed: int = setting(0, "number", "Seeds the data order and the samplers.", ge=0, lt=2**31)
    launcher: Literal["local", "ray"] = setting("local", "choice", "What starts the roles.")
    device: Literal["auto", "cpu", "cuda"] = setting(
        "auto", "choice", "Where models run. `auto`: CUDA if there is a GPU."
    )
    disable_fast_paths: list[FastPath] = setting(
        [], "names", "The GPU kernels to replace with their plain, slower equivalents."
    )


class ModelSettings(Section):
    path: str = setting(..., "name or path", "A Hugging Face model or folder.", min_length=1)
    overrides: dict[str, JsonValue] = setting(
        {}, "mapping", "Changes to the model's config, for learner, engine and export alike."
    )


class BatchSettings(Section):
    prompts: int = setting(32, "groups", "Prompts in one step, over all ranks.", ge=1)
    samples_per_prompt: int = setting(8, "responses", "Responses in one group.", ge=1)


class RolloutSettings(Section):
    engine: Literal["embedded", "sglang"] = setting("embedded", "choice", "What samples.")
    replicas: int = setting(1, "replicas", "Rollouters, each with an engine. Live.", ge=1)
    tensor_parallel: int = setting(1, "ranks", "Devices for each SGLang replica.", ge=1)
    dtype: Dtype = setting("auto", "choice", "`auto`: bfloat16 on a GPU, float32 on a CPU.")
    max_new_tokens: int = setting(512, "tokens", "The longest response or episode.", ge=1)
    temperature: float = setting(1.0, "number", "Used by sampler and learner alike.", ge=0.01)
    max_running: int = setting(64, "responses", "The most that one replica runs at once.", ge=1)
    chunk_tokens: int = setting(
        64, "tokens", "Sent at a time; about what a response loses with its replica.", ge=1
    )
    sglang_python: str | None = setting(
        None, "path", "The Python that has SGLang. Unset: `$ASYNCRL_SGLANG_PYTHON`, or this one."
    )
    sglang_args: dict[str, JsonValue] = setting({}, "mapping", "More SGLang server options.")


class LearnerSettings(Section):
    tensor_parallel: int = setting(1, "ranks", "Ranks that split each layer.", ge=1)
    pipeline_parallel: int = setting(1, "stages", "Stages that split the layers.", ge=1)
    data_parallel: int = setting(1, "copies", "Copies of the model that split a step.", ge=1)
    context_parallel: int = setting(1, "ranks", "Ranks that split a micro-batch's tokens.", ge=1)
    expert_parallel: int = setting(
        1, "ranks", "Of a stage's ranks, how many split the experts. It adds none.", ge=1
    )
    dtype: Dtype = setting("auto", "choice", "`auto`: bfloat16 on a GPU, float32 on a CPU.")
    kernels: Literal["auto", "torch", "transformer_engine"] = setting(
        "auto", "choice", "`auto`: Transformer Engine on a GPU that has it, unless with LoRA."
    )
    lr: float = setting(1e-6, "number", "AdamW's learning rate, at its peak. Live.", ge=0)
    warmup_steps: int = setting(0, "steps", "Over which the rate rises to its peak.", ge=0)
    lr_schedule: Literal["constant", "linear", "cosine"] = setting(
        "constant", "choice", "How it falls from there, over the rest of `schedule_steps`."
    )
    schedule_steps: int | None = setting(
        None, "steps", "The schedule's length, with its warm-up. Unset: `run.steps`.", ge=1
    )
    min_lr_ratio: float = setting(0.0, "share", "Of the peak, to which it falls.", ge=0, le=1)
    betas: tuple[Beta, Beta] = setting((0.9, 0.999), "pair", "AdamW's two decay rates.")
    weight_decay: float = setting(0.0, "number", "Decoupled; skips norms and biases.", ge=0)
    max_grad_norm: float = setting(1.0, "number", "The gradient is clipped to it. 0: never.", ge=0)
    micro_batch_tokens: int = setting(
        4096, "tokens", "Packed into one pass. A longer sequence gets a pass to itself.", ge=1
    )
    share_prefixes: bool = setting(
        True, "switch", "Compute the tokens that sequences start with in common only once."
    )
    replay_routing: bool = setting(
        False, "switch", "Send each token to the experts that SGLang chose for it."
    )
    megatron_args: dict[str, JsonValue] = setting({}, "mapping", "More Megatron-Core options.")

    @property
    def ranks(self) -> int:
        copy = self.tensor_parallel * self.context_parallel * self.pipeline_parallel
        return copy * self.data_parallel


class LoraSettings(Section):
    rank: int = setting(0, "number", "Train adapters of this rank alone. 0: all weights.", ge=0)
    alpha: float = setting(32.0, "number", "An adapter's output is scaled by alpha / rank.", gt=0)


class WeightsSettings(Section):
    dtype: Dtype = setting("auto", "choice", "As published. `auto`: the rollout's.")
    transport: Literal["staged", "collective"] = setting(
        "staged", "choice", "Deltas into shared memory, or a broadcast straight into SGLang."
    )
    cache: Literal["recompute", "keep"] = setting(
        "recompute", "choice", "What becomes of running responses' cache at a new version."
    )
    alarm_gap: float = setting(
        0.1, "nats", "A larger mean gap between sampler and learner at lag 0 is an alarm.", gt=0
    )


class StalenessSettings(Section):
    max_lag: int = setting(1, "versions", "The hard bound on lag. 0: synchronous. Live.", ge=0)
    lead: Lead = setting(
        "auto",
        "steps",
        "How far sampling runs ahead, up to `max_lag`. `auto`: the least that is as fast. Live.",
    )
    min_ess: float | None = setting(
        None,
        "share",
        "Lower the lead while the effective sample size is under this. Unset: never. Live.",
        gt=0,
        lt=1,
    )
    overdue: Overdue = setting("wait", "choice", "What a step does about a late group. Live.")
    publish_every: int = setting(1, "steps", "How often weights go to the replicas. Live.", ge=1)

    @field_validator("lead", mode="wrap")
    @classmethod
    def _one_message(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"this is auto or a whole number of steps, not {value!r}") from None

    @model_validator(mode="after")
    def _can_make_progress(self) -> Self:
        if self.publish_every > self.max_lag + 1:
            raise ValueError(
                f"publish_every={self.publish_every} needs max_lag >= {self.publish_every - 1}: "
                f"at max_lag={self.max_lag} the replicas would wait for weights that never come"
            )
        if self.lead != "auto" and not self.publish_every - 1 <= self.lead <= self.max_lag:
            raise ValueError(
                f"lead={self.lead} must be auto, or between publish_every - 1 = "
                f"{self.publish_every - 1} and max_lag = {self.max_lag}"
            )
        return self


class CheckpointSettings(Section):
    every_steps: int = setting(0, "steps", "Save at multiples of this. 0: not by steps.", ge=0)
    every_minutes: float = setting(
        15.0, "minutes", "Save after the first step this long after a save. 0: not by time.", ge=0
    )
    keep_last: int = setting(2, "checkpoints", "How many of the newest are kept.", ge=1)
    keep_best: bool = setting(True, "switch", "Also keep the one that was evaluated best.")


class FaultSettings(Section):
    max_restarts: int = setting(
        5, "restarts", "For each replica, and for learner and queue. Progress forgives them.", ge=0
    )
    max_repeats: int = setting(
        5,
        "count",
        "Failed groups, or skipped steps, in a row that stop a small run. See faults.md.",
        ge=1,
    )
    frozen_s: float = setting(30.0, "seconds", "A role or engine this silent is dead.", ge=1)
    stall_s: float = setting(
        600.0, "seconds", "A replica or a run that does nothing this long is stuck.", ge=1
    )
    start_s: float = setting(1800.0, "seconds", "The time that a role has to get ready.", ge=1)


class LogSettings(Section):
    wandb_project: str | None = setting(
        None, "name", "Log to this wandb project, as the `WANDB_*` variables say.", min_length=1
    )
    tensorboard: bool = setting(False, "switch", "Log to `tensorboard/` in the run's folder.")
    routes: bool = setting(
        True, "switch", "Keep replayed routes in `samples/`. They can be 30 times the rest."
    )


class Config(Section):
    """A config holds all the settings of a run."""

    run: RunSettings = Field(default_factory=RunSettings)
    model: ModelSettings
    data: DataSettings
    reward: RewardSettings = Field(default_factory=RewardSettings)
    env: EnvSettings = Field(default_factory=EnvSettings)
    filter: FilterSettings = Field(default_factory=FilterSettings)
    batch: BatchSettings = Field(default_factory=BatchSettings)
    rollout: RolloutSettings = Field(default_factory=RolloutSettings)
    learner: LearnerSettings = Field(default_factory=LearnerSettings)
    lora: LoraSettings = Field(default_factory=LoraSettings)
    algo: AlgoSettings = Field(default_factory=AlgoSettings)
    weights: WeightsSettings = Field(default_factory=WeightsSettings)
    staleness: StalenessSettings = Field(default_factory=StalenessSettings)
    checkpoint: CheckpointSettings = Field(default_factory=CheckpointSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    log: LogSettings = Field(default_factory=LogSettings)
    faults: FaultSettings = Field(default_factory=FaultSettings)
    cluster: ClusterSettings = Field(default_factory=ClusterSettings)
    slurm: SlurmSettings = Field(default_factory=SlurmSettings)

    _is_a_runs_own: bool = PrivateAttr(False)  # read from its folder, so live changes are in it
    _mode: Mode = PrivateAttr(Mode.TRAIN)

    @property
    def mode(self) -> Mode:
        return self._mode

    def in_mode(self, mode: Mode) -> Self:
        """Return a copy of these settings for a run in that mode."""
        copy = self.model_copy(deep=True)
        copy._mode = mode
        return copy

    def value_of(self, key: str) -> Any:
        """Look up a setting by its dotted name, such as `learner.lr`."""
        section, name = key.split(".")
        return getattr(getattr(self, section), name)

    @property
    def learner_ranks(self) -> int:
        """The run starts this many learner ranks, each of which takes a device."""
        return self.learner.ranks if self.mode is Mode.TRAIN else 0

    @model_validator(mode="after")
    def _can_split(self) -> Self:
        if self.staleness.overdue == "split" and (obstacle := obstacle_to_split(self)):
            raise ValueError(
                f"staleness.overdue=split trains on parts of groups and of responses, and "
                f"{obstacle} needs whole ones"
            )
        return self


def obstacle_to_split(config: Config) -> str | None:
    """Name a setting that rules out `staleness.overdue=split`, if there is one."""
    obstacles = {
        "filter.keep": config.filter.keep != "all",
        "a reward with batch: group": config.reward.scores_groups,
        "algo.correction=sequence": config.algo.correction == "sequence",
        "algo.reject_beyond": config.algo.reject_beyond is not None,
        "the gspo loss": config.algo.method.loss == "gspo",
        "a loss that compares responses": config.algo.loss_needs.whole_groups,
    }
    return next((name for name, is_set in obstacles.items() if is_set), None)


def longest_response(config: Config) -> int:
    """Return the most tokens that a response may have, in training or in any evaluation."""
    in_evaluations = [entry.max_new_tokens or 0 for entry in config.data.eval_sets(config.eval)]
    return max([config.rollout.max_new_tokens, *in_evaluations])


def all_settings() -> dict[str, Any]:
    """Return each setting's pydantic field, by dotted name."""
    settings = {}
    for section_name, section in Config.model_fields.items():
        assert section.annotation is not None
        for name, field in section.annotation.model_fields.items():
            settings[f"{section_name}.{name}"] = field
    return settings
