"""Every message of a run, by who sends it to whom."""

from typing import Annotated, Any, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from asyncrl.config.live import LiveSettings
from asyncrl.trajectory import Group, Ints, Prompt, Trajectory, TurnEnd
from asyncrl.wire.status import QueueStatus


class Base(Struct, tag=True, array_like=True):
    """A message travels as the name of its class, followed by its fields in order."""


# Rollouter to queue


class ReplicaHello(Base):
    """The first message of a replica that has started."""

    name: str
    attempt: int  # grows with each start, so that a dead replica's late messages are told apart
    host: str = ""
    relay: str = ""  # the address at which the replica hands weights on


class Serving(Base):
    """The replica has loaded this version, for which its engine paused this long."""

    version: int
    pause_s: float = 0.0


class Begin(Base):
    """An episode starts, or starts over. Any tokens that it had are void."""

    lease: int
    prompt: Ints | None  # None means the row's own prompt


class Branch(Base):
    """An episode starts one more sequence."""

    lease: int
    prompt: Ints | None  # None means the row's own prompt

    def add_to(self, trajectory: Trajectory) -> None:
        trajectory.further.append(Trajectory(prompt=self.prompt))


class EpisodeSummary(Base):
    """This tells how an episode went, before its last chunk. A long chat takes several."""

    lease: int
    last_sequence: int
    figures: dict[str, float]
    chat_part: str
    turn_ends: list[TurnEnd] = []
    turn_rewards: list[float] = []

    def add_to(self, trajectory: Trajectory) -> None:
        trajectory.last_sequence, trajectory.figures = self.last_sequence, self.figures
        trajectory.turn_ends, trajectory.env_turn_rewards = self.turn_ends, self.turn_rewards
        trajectory.chat += self.chat_part


class Chunk(Struct, array_like=True, gc=False):
    """The next tokens of one sequence of a trajectory, all from one version."""

    lease: int
    offset: int
    version: int
    tokens: bytes  # raw bytes, since `Ints` and `Floats` are slow to build for so few tokens
    logprobs: bytes
    finish: str | None
    observed: bool = False  # an environment's tokens, which carry no loss
    turns: int = 1  # this field and the next matter only in an episode's last chunk
    env_reward: float | None = None
    sequence: int = 0  # A trajectory's last chunk always belongs to its first sequence.

    @property
    def length(self) -> int:
        return len(self.tokens) // 4

    def add_to(self, trajectory: Trajectory) -> None:
        if self.sequence:
            trajectory = trajectory.further[self.sequence - 1]
        trajectory.tokens.frombytes(self.tokens)
        trajectory.logprobs.frombytes(self.logprobs)
        trajectory.mark_new_tokens(self.version, self.observed)
        trajectory.finish, trajectory.turns = self.finish, self.turns
        trajectory.env_reward = self.env_reward

    def __post_init__(self) -> None:
        if len(self.tokens) != len(self.logprobs) or len(self.tokens) % 4:
            raise ValueError("a chunk needs whole tokens, and one log-probability for each")


class Chunks(Base):
    """Chunks that were ready together. A message costs the queue more than a chunk does."""

    chunks: list[Chunk]


class StreamPart(Base):
    """The next bytes of one of a trajectory's streams, which may be too large for one message."""

    lease: int
    name: str
    offset: int
    content: bytes
    sequence: int = 0
    response: int | None = None  # a place in the lease's group, if the group was scored as a whole

    def add_to(self, trajectory: Trajectory) -> None:
        """A part replaces all that came from its offset on. One that leaves a gap is ignored."""
        streams = trajectory.sequences[self.sequence].streams
        known = streams.get(self.name, b"")
        if not (self.offset or self.content):
            streams.pop(self.name, None)
        elif self.offset <= len(known):
            streams[self.name] = known[: self.offset] + self.content


class Scored(Base):
    """The reward of a finished response, or the error that kept it from having one.

    A response that waits for its group to be scored has neither.
    """

    lease: int
    length: int  # the length of the response that was scored
    reward: float | None
    error: str | None
    scores: dict[str, float] = {}
    retries: int = 0
    outside_s: float = 0.0  # the time that the response spent in tools and in its reward
    teacher_failed: bool = False  # The error is the teacher's.

    def add_to(self, trajectory: Trajectory) -> None:
        trajectory.reward, trajectory.reward_error = self.reward, self.error
        trajectory.scores, trajectory.teacher_failed = self.scores, self.teacher_failed


class GroupScored(Base):
    """The reward and the sub-scores of each response of a `ScoreGroup`, or one error for all."""

    lease: int
    scores: list[tuple[float | None, dict[str, float]]]
    error: str | None
    retries: int = 0
    outside_s: float = 0.0  # the time that the group spent in its reward
    failed_to_beat: list[list[int]] = []  # for each response, as in a `Trajectory`

    def add_to(self, trajectories: list[Trajectory]) -> None:
        scores = self.scores if self.error is None else [(None, {})] * len(trajectories)
        for trajectory, (reward, parts) in zip(trajectories, scores, strict=True):
            trajectory.reward, trajectory.reward_error = reward, self.error
            trajectory.scores = parts
        for trajectory, places in zip(trajectories, self.failed_to_beat, strict=False):
            trajectory.failed_to_beat = places


class Span(Base):
    """What the sender has just finished doing. The learner sends these too."""

    activity: str
    seconds: float
    counts: dict[str, float]


# Queue to rollouter


class Sampling(Struct, array_like=True, frozen=True):
    """How one response is to be sampled."""

    max_new_tokens: int
    temperature: float  # 0 is greedy
    top_p: float = 1.0
    may_stop: bool = True  # False where a benchmark fixes the length
    seed: int | None = None  # set in an evaluation, so that every run has the same random numbers


class Task(Struct, array_like=True):
    """Continue this trajectory to its end, and score it."""

    lease: int
    prompt: Prompt
    so_far: Trajectory
    sampling: Sampling
    group: int | None  # None in an evaluation
    deadline: int = 0  # an engine that cannot run all at once serves the earliest first


class Sample(Base):
    """Start on some tasks that have one prompt, which may be large and so travels once."""

    prompt: Prompt
    others: list[tuple[int, Trajectory, Sampling, int | None, int]]  # each task's other fields

    @classmethod
    def all_for(cls, tasks: list[Task]) -> list[Self]:
        """Return a message for each prompt among the tasks."""
        by_prompt: dict[int, Self] = {}
        for task in tasks:
            message = by_prompt.setdefault(id(task.prompt), cls(task.prompt, []))
            message.others.append(
                (task.lease, task.so_far, task.sampling, task.group, task.deadline)
            )
        return list(by_prompt.values())

    @property
    def tasks(self) -> list[Task]:
        return [Task(fields[0], self.prompt, *fields[1:]) for fields in self.others]


class ScoreGroup(Base):
    """Score all responses to a prompt together, under the lease of the one that ended last.

    If the replica is lost, that response is leased again, and so the group is scored again.
    """

    lease: int
    prompt: Prompt
    responses: list[Trajectory]
    max_new_tokens: int

    @classmethod
    def of(cls, lease: int, prompt: Prompt, responses: list[Trajectory], limit: int) -> Self:
        return cls(lease, prompt, list(map(_without_streams, responses)), limit)


def _without_streams(response: Trajectory) -> Trajectory:
    return replace(response, streams={}, further=list(map(_without_streams, response.further)))


class Cancel(Base):
    """Stop sampling under this lease, which is void."""

    lease: int


class Serve(Base):
    """Fetch this version from these learner ranks, and serve it."""

    version: int
    sources: list[str]
    relays: list[str] = []  # the replica asks these relays before the sources, in this order


# Learner to queue


class LearnerHello(Base):
    """The first message of the learner, once all of its ranks are ready."""


class Published(Base):
    """Replicas can fetch this version from these addresses, one for each rank that has a share."""

    version: int
    sources: list[str]


class Busy(Base):
    """The learner has started or stopped computing."""

    busy: bool


class StepDone(Base):
    """The learner has closed this step. It skips the update if the gradient is not finite."""

    step: int
    skipped: bool
    metrics: dict[str, float | None]


class HeldOutLosses(Base):
    """In supervised training, the learner has measured this version on each evaluation set."""

    version: int
    rows: list[dict[str, Any]]


class Saving(Base):
    """The learner is writing its part of this checkpoint, so the queue adds its own."""

    step: int


class Saved(Base):
    """The learner's part of this checkpoint is on the disk."""

    step: int


class LearnerDone(Base):
    """The learner has saved, and will train no more."""

    model_version: int | None = None  # the version that the learner wrote as the final model


class Crashed(Base):
    """A rank failed after so many of the open step's groups. The queue saves them, and answers."""

    groups: int


# Queue to learner


class Train(Base):
    """One more group for the open step. Its prompt's `reference` is left out."""

    group: Group


class Release(Base):
    """This version has been evaluated, and need not be kept any longer."""

    version: int


# Rollouter to learner rank or relay, and back

Count = Annotated[int, Meta(ge=0)]


class FetchBucket(Base):
    """Send one bucket of a version's weights, from this offset on."""

    version: int
    source: Count  # the place of the learner rank among `Serve.sources`
    index: Count
    base: str = ""  # the checksum of the bucket that a delta could apply to
    host: str | None = None  # the asker's host, on which a file's path would do as the answer
    offset: Count = 0


class Bucket(Base):
    """A piece of the bucket, or of its delta, is attached. Or the whole bucket is at `path`."""

    count: int  # the number of buckets that the learner rank has
    checksum: str  # the checksum of the whole bucket
    size: Count
    is_delta: bool = False  # an empty delta says that the bucket has not changed
    path: str | None = None


class NotYet(Base):
    """The bucket is not ready, so the replica should ask again."""


class AskManifest(Base):
    """A replica asks for the `Manifest` of a version that it wants by the collective transport."""

    replica: str
    attempt: int
    version: int


class Manifest(Base):
    """The collective group to join, and each bucket's tensors with their shapes."""

    group: str
    rendezvous: str  # the file at which the group's members meet
    buckets: list[dict[str, list[int]]]


class SendNext(Base):
    """The replica's engine is ready for the broadcast of the next bucket."""

    replica: str
    group: str


class Gone(Base):
    """The sender no longer holds this version."""

    version: int


# Any role to driver


class Heartbeat(Base):
    """A role is alive. It says so four times a second."""

    name: str
    attempt: int
    ready: bool
    progress: int  # grows whenever the role gets something done
    doing: str
    wants_stop: bool
    status: QueueStatus | None  # only the queue has one
    has_work: bool = False  # a replica's progress depends on nobody else just now


class Failed(Base):
    """A role's last message, which says why it ends."""

    name: str
    attempt: int
    summary: str
    fatal: bool  # a restart would not help


class Report(Base):
    """Something to show: a "step" or "eval" row, or a "note"."""

    kind: str
    row: dict[str, Any]


# Driver to queue


class Evict(Base):
    """Give up on this attempt of a replica. The queue also sends it to one that reconnected."""

    name: str
    attempt: int


class Retune(Base):
    """The live settings that the user now wants. The queue passes them on between two steps."""

    settings: LiveSettings
    given_up: list[int] = []  # replicas that kept failing, and that nothing should wait for


class Halt(Base):
    """Checkpoint and end. The queue passes it on to the learner."""

    # If set, this version reached the target and is the final model.
    model_version: int | None = None


Message = (
    ReplicaHello
    | Serving
    | Begin
    | Branch
    | EpisodeSummary
    | Chunks
    | StreamPart
    | Scored
    | GroupScored
    | Span
    | Sample
    | ScoreGroup
    | Cancel
    | Serve
    | LearnerHello
    | Published
    | Busy
    | StepDone
    | HeldOutLosses
    | Saving
    | Saved
    | LearnerDone
    | Crashed
    | Train
    | Release
    | FetchBucket
    | Bucket
    | NotYet
    | AskManifest
    | Manifest
    | SendNext
    | Gone
    | Heartbeat
    | Failed
    | Report
    | Evict
    | Retune
    | Halt
)
