"""What a role is told when it starts. It is the same under any launcher."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import Struct

from asyncrl.config import Config
from asyncrl.models.architecture import Architecture
from asyncrl.store.folder import RunFolder
from asyncrl.wire.pulse import Pulse


class ModelFacts(Struct, frozen=True):
    weights: str  # the folder that training starts from
    architecture: Architecture
    stop_tokens: list[int]
    longest_prompt: int


class RoleSpec(Struct, frozen=True):
    kind: str  # "queue", "rollout" or "learner"
    index: int  # the replica, or the rank
    attempt: int  # the run's restarts before this start
    settings: dict[str, Any]
    run_dir: str
    staging_dir: str  # in shared memory
    model: ModelFacts
    resume_step: int | None
    driver: str  # addresses
    queue: str
    rendezvous: str

    @property
    def name(self) -> str:
        return role_name(self.kind, self.index)


@dataclass(frozen=True)
class Role:
    """A running role's surroundings."""

    spec: RoleSpec
    config: Config
    folder: RunFolder
    key: bytes
    pulse: Pulse

    @property
    def staging(self) -> Path:
        return Path(self.spec.staging_dir) / self.spec.name


def role_name(kind: str, index: int) -> str:
    return kind if kind == "queue" else f"{kind}-{index}"
