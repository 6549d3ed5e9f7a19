"""Every message of a run, by who sends it to whom."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from asyncrl.config.live import LiveSettings
from asyncrl.trajectory import Group, Ints, Prompt, Trajectory


class Base(Struct, tag=True, array_like=True):
    pass


# Rollouter to queue


class ReplicaHello(Base):
    name: str
    attempt: int  # grows with each start, so that a dead replica's late messages are told apart
    host: str = ""
    relay: str = ""  # where it hands weights on


class Serving(Base):
    version: int
    pause_s: float = 0.0


class Begin(Base):
    """An episode starts, or starts over. Any tokens that it had are void."""

    lease: int
    prompt: Ints | None  # None: its row's


class Chunk(Struct, array_like=True, gc=False):
    """The next tokens of one trajectory, all from one version."""

    lease: int
    offset: int
    version: int
    tokens: bytes  # of `Ints` and `Floats`, which take long to build for so few
    logprobs: bytes
    finish: str | None
    observed: bool = False  # an environment's tokens, which carry no loss
    turns: int = 1  # these two matter in an episode's last chunk
    env_reward: float | None = None

    @property
    def length(self) -> int:
        return len(self.tokens) // 4

    def add_to(self, trajectory: Trajectory) -> None:
        trajectory.tokens.frombytes(self.tokens)
        trajectory.logprobs.frombytes(self.logprobs)
        trajectory.mark_new_tokens(self.version, self.observed)
        trajectory.finish, trajectory.turns = self.finish, self.turns
        trajectory.env_reward = self.env_reward

    def __post_init__(self) -> None:
        if len(self.tokens) != len(self.logprobs) or len(self.tokens) % 4:
            raise ValueError("a chunk needs whole tokens, and one log-probability for each")


class Chunks(Base):
    """Those that were ready together. A message costs the queue more than a chunk does."""

    chunks: list[Chunk]


class StreamPart(Base):
    """The next bytes of one of a trajectory's streams, which may be too large for one message."""

    lease: int
    name: str
    offset: int
    content: bytes

    def add_to(self, trajectory: Trajectory) -> None:
        """A part replaces all that came from its offset on. One that leaves a gap is ignored."""
        known = trajectory.streams.get(self.name, b"")
        if self.offset <= len(known):
            trajectory.streams[self.name] = known[: self.offset] + self.content


class Scored(Base):
    lease: int
    length: int  # of the response that was scored
    reward: float | None
    error: str | None
    scores: dict[str, float] = {}
    retries: int = 0

    def add_to(self, trajectory: Trajectory) -> None:
        trajectory.reward, trajectory.reward_error = self.reward, self.error
        trajectory.scores = self.scores


class Span(Base):
    """What the sender has just finished doing. The learner sends these too."""

    activity: str
    seconds: float
    counts: dict[str, float]


# Queue to rollouter


class Sampling(Struct, array_like=True, frozen=True):
    max_new_tokens: int
    temperature: float  # 0 is greedy
    top_p: float = 1.0
    may_stop: bool = True  # False where a length is replayed


class Task(Struct, array_like=True):
    """Continue this trajectory to its end, and score it."""

    lease: int
    prompt: Prompt
    so_far: Trajectory
    sampling: Sampling
    group: int | None  # None in an evaluation
    deadline: int = 0  # an engine that cannot run all at once serves the earliest first


class Sample(Base):
    tasks: list[Task]


class Cancel(Base):
    lease: int


class Serve(Base):
    """Fetch this version from these learner stages, and serve it."""

    version: int
    sources: list[str]
    relays: list[str] = []  # to ask before those, in this order


# Learner to queue


class LearnerHello(Base):
    pass


class Published(Base):
    version: int
    sources: list[str]


class Busy(Base):
    busy: bool


class StepDone(Base):
    step: int
    skipped: bool
    metrics: dict[str, float | None]


class Saving(Base):
    """The learner is writing its part of this checkpoint, so the queue adds its own."""

    step: int


class Saved(Base):
    step: int


class LearnerDone(Base):
    model_version: int | None = None  # that it wrote as the final model


# Queue to learner


class Train(Base):
    """One more group for the open step."""

    group: Group


class Release(Base):
    """This version has been evaluated, and need not be kept any longer."""

    version: int


# Rollouter to learner stage or relay, and back

Count = Annotated[int, Meta(ge=0)]


class FetchBucket(Base):
    version: int
    stage: Count
    index: Count
    base: str = ""  # the checksum of the bucket that a delta could apply to
    host: str | None = None  # on which a path would do
    offset: Count = 0


class Bucket(Base):
    """A piece of it, or of its delta, is attached. Or it is at `path`."""

    count: int  # of buckets in its stage
    checksum: str  # of the whole bucket
    size: Count
    is_delta: bool = False
    path: str | None = None


class NotYet(Base):
    pass


class AskManifest(Base):
    replica: str
    attempt: int
    version: int


class Manifest(Base):
    """The collective group to join, and each bucket's tensors with their shapes."""

    group: str
    rendezvous: str  # a file
    buckets: list[dict[str, list[int]]]


class SendNext(Base):
    replica: str
    group: str


class Gone(Base):
    version: int


# Any role to driver


class Heartbeat(Base):
    name: str
    attempt: int
    ready: bool
    progress: int  # grows whenever the role gets something done
    doing: str
    wants_stop: bool
    details: dict[str, Any]


class Failed(Base):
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
    """The queue also answers a replica that has lost its connection with this."""

    name: str
    attempt: int


class Retune(Base):
    """The live settings that the user now wants. The queue passes them on between two steps."""

    settings: LiveSettings


class Halt(Base):
    """Checkpoint and end. The queue passes it on to the learner."""

    model_version: int | None = None  # to write as the final model: it reached the target


Message = (
    ReplicaHello
    | Serving
    | Begin
    | Chunks
    | StreamPart
    | Scored
    | Span
    | Sample
    | Cancel
    | Serve
    | LearnerHello
    | Published
    | Busy
    | StepDone
    | Saving
    | Saved
    | LearnerDone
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
