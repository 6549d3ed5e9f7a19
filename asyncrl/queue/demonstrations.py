"""In supervised training, each group is one demonstration that comes finished from the data."""

from asyncrl.errors import RunError
from asyncrl.queue.groups import Finished, Groups
from asyncrl.trajectory import Group, Ints
from asyncrl.wire.messages import Task

ROWS_PER_PASS = 32  # Tokenising takes time, in which the queue answers no message.


class DemonstratedGroups(Groups):
    """These groups need no replica, so they are ready as soon as they are admitted."""

    _unusable = 0  # So many rows in a row were set aside.

    def dispatch(self) -> list[tuple[str, Task]]:
        """Admit more rows, up to the end of the step after the open one. There are no tasks."""
        for _ in range(ROWS_PER_PASS):
            if self.fatal_error or (number := self.scheduler.admit_finished()) is None:
                break
            try:
                self._add_group(number)
            except RunError as error:
                self.fatal_error = str(error)
                self.scheduler.withdraw_from(number)
        return []

    def hand_out(self) -> list[Group]:
        """No weights sampled these tokens, so they get the version that trains on them."""
        groups, version = super().hand_out(), Ints([self.scheduler.state.step - 1])
        for sequence in (x for group in groups for x in group.trajectories[0].sequences):
            sequence.versions = Ints(version * len(sequence.tokens))
        return groups

    def _add_group(self, number: int) -> None:
        epoch, prompt, flaw, response = self._workload.draw(number)
        group = Group(number, epoch, 0, prompt, [response] if response else [])
        if flaw is None:
            self.by_id[number], self._unusable = group, 0
            self.scheduler.make_ready(number)
            self.ended_early.append(Finished(group))
            return
        self.scheduler.set_aside(number)
        self.ended_early.append(Finished(group, *flaw))
        self._unusable += 1
        if self._unusable > 2 * sum(self._workload.order.sizes):
            self.fatal_error = (
                f"The last {self._unusable:,} rows were all set aside, so none seems to be usable. "
                f"The last is row {prompt.row}. {flaw.detail}"
            )
