"""All roles share these records of prompts, trajectories and groups."""

import sys
from array import array
from collections.abc import Iterable
from typing import Self

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

LARGEST_SCORE = 3.4e38  # the largest float32, the type in which the loss is computed
TOKEN_BYTES = 12  # an id, a log-probability and a version
OF_A_SEQUENCE = ("prompt", "tokens", "logprobs", "versions", "observations", "streams", "too_old")

TurnEnd = tuple[int, int]  # a turn's sequence, and the number of its tokens when the turn ended


class Ints(array):
    """This array holds token ids or versions at four bytes each; a list would take about 36."""

    __slots__ = ()

    def __new__(cls, values: Iterable[int] = ()) -> Self:
        return super().__new__(cls, "i", values)  # type: ignore[return-value]


class Floats(array):
    """This array holds log-probabilities as float32."""

    __slots__ = ()

    def __new__(cls, values: Iterable[float] = ()) -> Self:
        return super().__new__(cls, "f", values)  # type: ignore[return-value]


class Image(Struct, frozen=True):
    """This record stands for one of a prompt's images, whose bytes are in the run's folder."""

    key: int  # This hash of the bytes is positive and has at most 63 bits.
    tokens: int  # So many of the prompt's placeholder ids are this image's.


class Prompt(Struct, frozen=True, omit_defaults=True):
    """A prompt is one row of data, ready to sample from."""

    source: str
    row: int
    tokens: Ints
    reference: str  # JSON: what the reward needs to know about the row
    images: tuple[Image, ...] = ()  # in the order of their placeholders
    source_number: int = 0  # The training sources are counted first, and then the evaluation sets.


class Trajectory(Struct):
    """A trajectory is one response or episode, whole or partial.

    Its three arrays always have the same length. They hold an episode's first sequence, and
    `further` holds any others. Checkpoints store its fields by name.
    """

    tokens: Ints = field(default_factory=Ints)
    logprobs: Floats = field(default_factory=Floats)
    versions: Ints = field(default_factory=Ints)
    finish: str | None = None  # why it ended: "stop", "length", "turns" or "error"
    reward: float | None = None
    reward_error: str | None = None
    advantage: float = 0.0
    scores: dict[str, float] = {}  # the reward's parts
    observations: list[tuple[int, int]] = []  # start and end of tokens that were not sampled
    prompt: Ints | None = None  # set if an episode began from another prompt than its row's
    turns: int = 1
    env_reward: float | None = None
    streams: dict[str, bytes] = {}  # by name, as the records in `algo.streams` encode them
    straggler: bool = False  # it was still running when its group was split
    # This many of a straggler's first tokens are beyond the bound, and have no loss.
    too_old: int = 0
    # Each of these has its own prompt, tokens and streams. All else is the whole episode's.
    further: list["Trajectory"] = []
    last_sequence: int = 0  # This sequence had the episode's last turn.
    chat: str = ""  # This JSON holds an episode's messages, until the episode has its advantage.
    figures: dict[str, float] = {}  # An episode's tools and environment report these metrics.
    turn_ends: list[TurnEnd] = []  # An episode has one for each turn that ended with tokens.
    teacher_failed: bool = False  # If so, `reward_error` tells of the teacher.
    env_turn_rewards: list[float] = []  # These are the parts of `env_reward` that the turns earned.
    # A judge compared it with the responses at these places in its group, and did not prefer it.
    failed_to_beat: list[int] = []

    @property
    def sequences(self) -> list["Trajectory"]:
        return [self, *self.further]

    def one_for_each_sequence(self) -> list["Trajectory"]:
        """Return each sequence as a trajectory by itself, with the episode's reward and so on."""
        if not self.further:
            return [self]
        return [
            replace(self, further=[], **{name: getattr(each, name) for name in OF_A_SEQUENCE})
            for each in self.sequences
        ]

    def extend(
        self, tokens: Iterable[int], logprobs: Iterable[float], version: int, observed: bool = False
    ) -> None:
        """Append tokens that one version sampled, or that were observed."""
        self.tokens.extend(tokens)
        self.logprobs.extend(logprobs)
        self.mark_new_tokens(version, observed)

    def mark_new_tokens(self, version: int, observed: bool) -> None:
        """Give this version to the tokens that have none yet, and note if they were observed."""
        start, end = len(self.versions), len(self.tokens)
        self.versions.frombytes(version.to_bytes(4, sys.byteorder, signed=True) * (end - start))
        if observed:
            self.observations.append((start, end))

    def bytes_since(self, offset: int) -> tuple[bytes, bytes]:
        """Return the tokens and the log-probabilities from this offset on, as they travel."""
        return self.tokens[offset:].tobytes(), self.logprobs[offset:].tobytes()

    @property
    def sampled(self) -> int:
        """The model sampled this many of the tokens of all sequences. The rest were observed."""
        observed = sum(end - start for start, end in self.observations)
        return len(self.tokens) - observed + sum(each.sampled for each in self.further)

    @property
    def trained(self) -> int:
        """This many of the tokens of all sequences are in the loss."""
        return sum(int(each.loss_mask.sum()) for each in self.sequences)

    @property
    def size(self) -> int:
        """The tokens of all sequences and their values take this many bytes."""
        own = TOKEN_BYTES * len(self.tokens) + sum(map(len, self.streams.values()))
        return own + sum(each.size for each in self.further)

    @property
    def loss_mask(self) -> np.ndarray:
        """The mask is true for the tokens that were sampled and are within the bound."""
        mask = np.ones(len(self.tokens), bool)
        mask[: self.too_old] = False
        for start, end in self.observations:
            mask[start:end] = False
        return mask

    def prompt_in(self, prompt: Prompt) -> Ints:
        """Return the tokens that come before this trajectory, given its row's prompt."""
        return prompt.tokens if self.prompt is None else self.prompt


class Group(Struct):
    """A group holds the responses to one prompt."""

    id: int
    epoch: int
    max_lag: int  # the staleness bound under which the group was admitted
    prompt: Prompt
    trajectories: list[Trajectory]
    excused: bool = False  # `overdue: allow` has lifted the bound for this group

    @property
    def takes_seat(self) -> bool:
        """A group that is handed to the learner takes a seat, unless it is a straggler alone."""
        return not self.trajectories[0].straggler
