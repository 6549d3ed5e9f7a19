"""In supervised training, each group is one demonstration that comes finished from the data."""

from collections.abc import Sequence

from asyncrl.config import Config
from asyncrl.config.live import LiveSettings
from asyncrl.errors import RunError
from asyncrl.queue.groups import Finished, Groups
from asyncrl.queue.order import MixedOrder
from asyncrl.queue.state import QueueState
from asyncrl.tasks.data.dialogue_table import DialogueTable
from asyncrl.tasks.data.table import BadPrompt
from asyncrl.trajectory import Group, Ints
from asyncrl.wire.messages import Task

ROWS_PER_PASS = 32  # Tokenising takes time, in which the queue answers no message.


class Demonstrations:
    """These are the training rows of a supervised run, in the order that its settings give."""

    def __init__(self, config: Config, tables: Sequence[DialogueTable]) -> None:
        self._tables, rows = tables, {table.info.label: table.rows for table in tables}
        self.order = MixedOrder(rows, config.run.seed, config.data.shuffle)

    def draw(self, number: int) -> Finished:
        """Return the next row as the group of this number, or raise `RunError`."""
        source, epoch, place = self.order.next_row()
        try:
            prompt, response = self._tables[source][place]
        except BadPrompt as bad:
            return Finished(Group(number, epoch, 0, bad.prompt, []), bad.reason, bad.detail)
        return Finished(Group(number, epoch, 0, prompt, [response]))


class DemonstratedGroups(Groups):
    """These groups need no replica, so they are ready as soon as they are admitted."""

    def __init__(
        self, config: Config, live: LiveSettings, state: QueueState, rows: Demonstrations
    ) -> None:
        super().__init__(config, live, state, rows)  # type: ignore[arg-type]  # Nothing is sampled.
        self._rows, self._unusable = rows, 0  # So many rows in a row were set aside.

    def dispatch(self) -> list[tuple[str, Task]]:
        """Admit more rows, up to the end of the step after the open one. There are no tasks."""
        for _ in range(ROWS_PER_PASS):
            if self.fatal_error or (number := self.scheduler.admit_finished()) is None:
                break
            try:
                self._take(self._rows.draw(number))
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

    def _take(self, drawn: Finished) -> None:
        self.ended_early.append(drawn)
        if drawn.reason is None:
            self.by_id[drawn.group.id], self._unusable = drawn.group, 0
            self.scheduler.make_ready(drawn.group.id)
            return
        self.scheduler.set_aside(drawn.group.id)
        self._unusable += 1
        if self._unusable > 2 * sum(self._rows.order.sizes):
            self.fatal_error = (
                f"The last {self._unusable:,} rows were all set aside, so none seems to be usable. "
                f"The last is row {drawn.group.prompt.row}. {drawn.detail}"
            )
