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

from asyncrl.config.algo import GROUP_ADVANTAGES, AlgoSettings
from asyncrl.config.cluster import ClusterSettings, SlurmSettings
from asyncrl.config.critic import CriticSettings
from asyncrl.config.env import EnvSettings
from asyncrl.config.reward import RewardSettings
from asyncrl.config.section import Section, setting
from asyncrl.config.sources import SourceTask, with_default_fn
from asyncrl.config.task import DataSettings, DataSource, EvalSettings, FilterSettings
from asyncrl.config.teacher import TeacherSettings

Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Overdue = Literal["wait", "split", "drop", "allow"]
Lead = int | Literal["auto"]
FastPath = Literal["attention", "head", "swiglu", "rope", "weight_gradient", "moe_permutation"]
Beta = Annotated[float, Field(ge=0, lt=1)]


class Mode(Enum):
    """The mode says what a run does. The command chooses it, so it is not a setting."""

    TRAIN = "train"
    EVALUATE = "evaluate"  # `asyncrl eval`: no learner starts, and the model's files are published
    SUPERVISED = "sft"  # `asyncrl sft`: no replica starts, and the responses come from the data

    @property
    def trains(self) -> bool:
        return self is not Mode.EVALUATE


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


class RolloutSettings(Section):
    engine: Literal["embedded", "sglang"] = setting(
        "embedded",
        "choice",
        "The inference engine samples the responses. `embedded` runs a transformers model on a "
        "CPU or one GPU, and `sglang` starts an SGLang server for each replica.",
    )
    replicas: int = setting(
        1,
        "replicas",
        "This many copies of the model sample in parallel, each in an engine of its own.",
        ge=1,
    )
    tensor_parallel: int = setting(
        1,
        "ranks",
        "Each replica splits its model over this many GPUs. A value above 1 needs "
        "`rollout.engine=sglang`.",
        ge=1,
    )
    dtype: Dtype = setting(
        "auto",
        "choice",
        "The engines compute in this precision. `auto` means bfloat16 on a GPU and float32 on a "
        "CPU.",
    )
    max_new_tokens: int = setting(
        512,
        "tokens",
        "A response is cut off at this many tokens. In an episode, the limit covers all turns and "
        "observations together.",
        ge=1,
    )
    temperature: float = setting(
        1.0,
        "number",
        "Training responses are sampled at this temperature, and the learner computes its "
        "log-probabilities at the same one. Training has no top-p or top-k, because they would "
        "bias the importance ratio.",
        ge=0.01,
    )
    max_running: int = setting(
        64, "responses", "Each replica samples at most this many responses at once.", ge=1
    )
    chunk_tokens: int = setting(
        64,
        "tokens",
        "A replica sends an unfinished response to the queue in chunks of this many tokens. If "
        "the replica dies, each of its responses loses about one chunk at most.",
        ge=1,
    )
    sglang_python: str | None = setting(
        None,
        "path",
        "The SGLang servers run under this Python interpreter. If unset, they use "
        "`$ASYNCRL_SGLANG_PYTHON`, or else the interpreter that runs asyncrl.",
    )
    sglang_args: dict[str, JsonValue] = setting(
        {},
        "mapping",
        "These options are passed to each SGLang server, such as `mem_fraction_static: 0.8`. "
        "Options that asyncrl sets itself, or that would make the engine differ from the learner, "
        "are refused.",
    )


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


class WeightsSettings(Section):
    dtype: Dtype = setting(
        "auto",
        "choice",
        "The learner sends weights to the replicas in this precision. `auto` means "
        "`rollout.dtype`.",
    )
    transport: Literal["staged", "collective"] = setting(
        "staged",
        "choice",
        "The transport carries new weights to the replicas. With `staged`, a replica fetches them "
        "into shared memory in the background, as a delta where that is smaller, and pauses only "
        "to load them. With `collective`, the learner broadcasts them straight into SGLang, which "
        "pauses for the whole transfer.",
    )
    cache: Literal["recompute", "keep"] = setting(
        "recompute",
        "choice",
        "When a replica loads new weights, `recompute` prefills its unfinished responses again. "
        "`keep` continues them from the KV cache of the older weights, which is faster but adds "
        "to the mismatch between engine and learner.",
    )
    alarm_gap: float = setting(
        0.1,
        "nats",
        "The run prints an alarm, and trains on, if the engine's and the learner's "
        "log-probabilities of a step's on-policy tokens (lag 0) differ by more than this on "
        "average.",
        gt=0,
    )


class StalenessSettings(Section):
    max_lag: int = setting(
        1,
        "versions",
        "No token in the loss was sampled more than this many optimizer updates before the "
        "weights that train on it, unless `staleness.overdue` is `allow`. A bound of 0 makes "
        "training synchronous and on-policy.",
        ge=0,
    )
    lead: Lead = setting(
        "auto",
        "steps",
        "The replicas may start this many steps' worth of groups beyond the next step. The lead "
        "sets the lag of a typical token, and must lie between `staleness.publish_every` - 1 and "
        "`staleness.max_lag`. `auto` keeps choosing the smallest lead that costs almost no "
        "throughput.",
    )
    min_ess: float | None = setting(
        None,
        "fraction",
        "The run lowers the lead while the effective sample size of the importance weights, as a "
        "fraction of the batch, is below this value. If unset, the effective sample size does not "
        "affect the lead.",
        gt=0,
        lt=1,
    )
    overdue: Overdue = setting(
        "wait",
        "choice",
        "This rule applies when a group is still being sampled in the last step that may train on "
        "it. `wait` holds up the step. `split` trains on the group's finished responses now and "
        "on the others later. `drop` sets the group aside. `allow` trains on the group later, "
        "beyond the bound.",
    )
    publish_every: int = setting(
        1,
        "steps",
        "The learner publishes its weights to the replicas once in this many steps, and also for "
        "each evaluation. The value may be at most `staleness.max_lag` + 1.",
        ge=1,
    )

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
    teacher: TeacherSettings = Field(default_factory=TeacherSettings)
    critic: CriticSettings = Field(default_factory=CriticSettings)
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
    _unused: tuple[str, ...] = PrivateAttr(())  # These were set, and the mode has no use for them.

    @property
    def mode(self) -> Mode:
        return self._mode

    @property
    def is_supervised(self) -> bool:
        return self._mode is Mode.SUPERVISED

    def in_mode(self, mode: Mode) -> Self:
        """Return a copy of these settings for a run in that mode."""
        copy = self.model_copy(deep=True)
        copy._mode = mode
        return copy

    def value_of(self, key: str) -> Any:
        """Look up a setting by its dotted name, such as `learner.lr` or `data.train.0.weight`."""
        value: Any = self
        for part in key.split("."):
            if isinstance(value, list):  # As in an override, a source's name goes before a place.
                value = next((x for x in value if x.name == part), None) or value[int(part)]
            else:
                value = getattr(value, part)
        return value

    def task_of(self, source: DataSource, is_held_out: bool = False) -> SourceTask:
        """Join a source with its own `reward` and `env`, or with the run's where it has none."""
        env = source.env or self.env
        reward = with_default_fn(source.reward or self.reward, env)
        return SourceTask(
            source, reward.in_evaluation() if is_held_out else reward, env, is_held_out
        )

    def tasks(self) -> list[SourceTask]:
        """List the sources that the run uses, in the order of `Prompt.source_number`."""
        train = self.data.train_sources() if self.mode.trains else []
        held_out = self.data.eval_sets(self.eval)
        return [*map(self.task_of, train), *(self.task_of(each, True) for each in held_out)]

    @property
    def learner_ranks(self) -> int:
        """The run starts this many learner ranks, each of which takes a device."""
        return self.learner.ranks if self.mode.trains else 0

    @property
    def replicas(self) -> int:
        """The run starts this many replicas."""
        return 0 if self.is_supervised else self.rollout.replicas

    def teacher_of(self, source: DataSource) -> str | None:
        """Return the source's own teacher, or else the run's."""
        return source.teacher or self.algo.teacher

    @property
    def distils(self) -> bool:
        """The run distils if any of its training sources has a teacher."""
        return any(map(self.teacher_of, self.data.train_sources()))

    @property
    def sampled_per_prompt(self) -> int:
        """The replicas sample a group's responses, and for ReMax a greedy one after them."""
        return self.batch.samples_per_prompt + (self.algo.method.advantage == "remax")

    @model_validator(mode="after")
    def _has_a_signal(self) -> Self:
        advantage, loss = self.algo.method.advantage, self.algo.method.loss
        if advantage != "gae" and self.critic.model_dump(exclude_defaults=True):
            raise ValueError("The critic section is set, but only algo.advantage=gae has a critic")
        if advantage == "none" and not self.distils and ".py:" not in loss:
            raise ValueError("algo.advantage=none leaves nothing to learn without algo.teacher")
        if self.algo.loss_needs.pairs and self.distils:
            raise ValueError(f"A source has a teacher, for which algo.loss={loss} has no use")
        if self.algo.loss_needs.pairs and self.batch.samples_per_prompt < 2:
            raise ValueError(f"algo.loss={loss} needs batch.samples_per_prompt of 2 or more")
        return self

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
    rewards = [task.reward for task in config.tasks() if not task.is_held_out]
    algo = config.algo
    obstacles = {
        "filter.keep": config.filter.keep != "all",
        "the compare reward": any(x.compares_with == "group" for y in rewards for x in y.terms()),
        "a reward with batch: group": any(reward.scores_groups for reward in rewards),
        "algo.correction=sequence": algo.correction == "sequence",
        "algo.reject_beyond": algo.reject_beyond is not None,
        "the gspo loss": algo.method.loss == "gspo",
        "a loss that compares responses": algo.loss_needs.whole_groups or algo.loss_needs.pairs,
        "algo.advantage=remax": algo.method.advantage == "remax",
        "algo.kl_reward_coef": algo.kl_reward_coef and algo.method.advantage in GROUP_ADVANTAGES,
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
