"""What a role is told when it starts. It is the same under any launcher."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import Struct

from asyncrl.config import Config
from asyncrl.config.schema import Mode
from asyncrl.models.architecture import PACKED, Architecture
from asyncrl.models.folder import StoredWeights
from asyncrl.models.images import ImageReader
from asyncrl.records.folder import RunFolder
from asyncrl.wire.heartbeat import HeartbeatSender
from asyncrl.wire.status import role_name


class TeacherFacts(Struct, frozen=True):
    """The driver found this out about a teacher. A URL has only the first two fields."""

    vocab_size: int
    context_length: int
    folder: str = ""
    attention: str = PACKED  # An embedded teacher uses this attention.
    shares_prefixes: bool = True


class ModelFacts(Struct, frozen=True):
    """What the driver found out about the model and its prompts, so that no role has to."""

    weights: str  # the folder that `model.path` stands for
    architecture: Architecture
    stop_tokens: list[int]
    longest_prompt: int  # the longest prompt that was measured, or that an episode may begin with
    prompt_limit: int
    tools: list[list[dict[str, Any]]]  # the JSON schemas of each source's tools, by its number
    stored: StoredWeights = StoredWeights()  # the weights that training or evaluation starts from
    has_images: bool = False  # Some prompts have images.
    trains_on_images: bool = False  # Some of those are for training, and not only for evaluation.
    # The parity check chose this attention for the embedded engine, by transformers' name for it.
    engine_attention: str = PACKED
    companions: dict[str, StoredWeights] = {}  # the reference's and the critic's first weights
    teachers: dict[str, TeacherFacts] = {}  # by `algo.teacher`, or a source's own


class RoleSpec(Struct, frozen=True):
    """All that a launcher hands to the process of one role."""

    kind: str  # "queue", "rollout", "learner", "teacher", or "weights" in `Mode.EVALUATE`
    module: str  # the role runs this module's `main`
    index: int  # the replica, or the rank
    attempt: int  # greater than at any earlier start of this role
    settings: dict[str, Any]
    run_dir: str
    staging_dir: str  # a folder in shared memory, with the same path on each node of a replica
    model: ModelFacts
    resume_step: int | None
    unscored: list[int]  # versions before `resume_step` whose evaluation was cut off
    mode: Mode
    driver: str  # this field and the next are addresses
    queue: str
    rendezvous: str  # a file, at which the ranks of the learner or of one replica meet
    ip: str  # the address that the role listens on
    node: int = 0  # which of a replica's nodes this is. The first leads
    nodes: int = 1
    argument: Any = None  # JSON, for a module that runs in the place of the usual one

    @property
    def name(self) -> str:
        return role_name(self.kind, self.index, self.node)

    @property
    def stacks_file(self) -> Path:
        return Path(self.staging_dir) / "stacks"


@dataclass(frozen=True)
class Role:
    """A running role's surroundings."""

    spec: RoleSpec
    config: Config
    folder: RunFolder
    key: bytes
    heartbeat: HeartbeatSender

    @property
    def staging(self) -> Path:
        return Path(self.spec.staging_dir)

    def open_images(self) -> ImageReader | None:
        """Return a reader of the prompts' images, if they have any."""
        if not self.spec.model.has_images:
            return None
        return ImageReader(self.folder.model_files, self.folder.images)
