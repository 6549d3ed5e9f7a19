"""The driver reaches each `NodeActor` by a client that never waits, as a node may be cut off."""

import signal
import time
from dataclasses import replace
from typing import Any

import ray

from asyncrl.errors import RunError
from asyncrl.launch.fleet import ProcessState
from asyncrl.launch.placement import NodeAllocation
from asyncrl.role import RoleSpec

POLL_S = 0.25


class NodeActorClient:
    """A client remembers which roles should run on its node, and tells the actor as it polls."""

    def __init__(self, actor: Any, allocation: NodeAllocation) -> None:
        self.actor = actor
        self.allocation = allocation
        self.states: dict[str, ProcessState] = {}
        self._wanted: dict[str, RoleSpec] = {}
        self._asked: dict[str, RoleSpec] = {}  # the roles that the latest call asked for
        self._call: Any = None
        self._called_at = 0.0

    def start(self, spec: RoleSpec) -> None:
        self._wanted[spec.name], self.states[spec.name] = spec, ProcessState()

    def kill(self, names: list[str]) -> None:
        for name in self._wanted.keys() & names:
            del self._wanted[name], self.states[name]

    @property
    def is_settled(self) -> bool:
        """This is true once the node has done all that we want of it."""
        return self._call is None and self._asked == self._wanted

    def poll(self) -> None:
        """Take in the actor's answer if it has come, or else send the next call when it is due."""
        if self._call is not None and ray.wait([self._call], timeout=0)[0]:
            call, self._call = self._call, None
            try:
                self._take(ray.get(call))
            except ray.exceptions.RayError as error:
                reason = getattr(error, "cause", error)
                raise RunError(f"Ray could not run {self.allocation.team}: {reason}") from None
        elif self._call is None:
            is_due = self._wanted and time.monotonic() - self._called_at > POLL_S
            if is_due or not self.is_settled:
                self._asked, self._called_at = dict(self._wanted), time.monotonic()
                self._call = self.actor.run_only.remote(list(self._asked.values()))

    def _take(self, states: dict[str, ProcessState]) -> None:
        for name, state in states.items():
            known = self.states.get(name)
            if known is None or known.exit_code is not None:
                continue
            if self._wanted[name] is not self._asked[name]:
                continue  # the state is that of an earlier attempt
            if known.pid is not None and (known.host, known.pid) != (state.host, state.pid):
                # The actor died and took the role with it. Ray has made a new actor since.
                state = replace(known, exit_code=-signal.SIGKILL)
            self.states[name] = state
