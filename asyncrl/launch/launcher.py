"""What the driver needs from whatever starts the roles."""

from typing import Protocol

from asyncrl.launch.fleet import ProcessState
from asyncrl.role import RoleSpec


class Launcher(Protocol):
    ip: str  # where the driver and the queue listen
    exit_delay_s: float  # how long it may take to hear that a process has ended
    nodes_per_replica: int

    def reserve(self, replicas: int) -> None:
        """Hold devices for this many replicas, or raise `ConfigError` and hold as before."""

    def start(self, spec: RoleSpec) -> None: ...

    def states(self) -> dict[str, ProcessState]:
        """Report on every role that is started and not killed, by name, without waiting."""

    def kill(self, names: list[str]) -> None: ...

    def stacks(self) -> dict[str, str]: ...

    def close(self) -> None: ...
