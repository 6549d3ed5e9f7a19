"""This module joins the sections of settings into a `Config`, and checks them together."""

from enum import Enum
from typing import Any, Self

from pydantic import (
    Field,
    PrivateAttr,
    model_validator,
)

from asyncrl.config.algo import GROUP_ADVANTAGES, AlgoSettings
from asyncrl.config.cluster import ClusterSettings, SlurmSettings
from asyncrl.config.critic import CriticSettings
from asyncrl.config.env import EnvSettings
from asyncrl.config.learner import LearnerSettings, LoraSettings
from asyncrl.config.reward import RewardSettings
from asyncrl.config.rollout import RolloutSettings, WeightsSettings
from asyncrl.config.run import (
    BatchSettings,
    CheckpointSettings,
    FaultSettings,
    LogSettings,
    ModelSettings,
    RunSettings,
)
from asyncrl.config.section import Section
from asyncrl.config.sources import SourceTask, with_default_fn
from asyncrl.config.staleness import StalenessSettings
from asyncrl.config.task import DataSettings, DataSource, EvalSettings, FilterSettings
from asyncrl.config.teacher import TeacherSettings


class Mode(Enum):
    """The mode says what a run does. The command chooses it, so it is not a setting."""

    TRAIN = "train"
    EVALUATE = "evaluate"  # `asyncrl eval`: no learner starts, and the model's files are published
    SUPERVISED = "sft"  # `asyncrl sft`: no replica starts, and the responses come from the data

    @property
    def trains(self) -> bool:
        return self is not Mode.EVALUATE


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
        if "teacher_coef" in self.algo.model_dump(exclude_defaults=True) and not self.distils:
            raise ValueError("algo.teacher_coef is set, but the run has no teacher to weigh")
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
