"""The queue's process: the socket, the clock and the files around `QueueCore`."""

import gc
import math
import time
from collections.abc import Sequence

from tokenizers import Tokenizer

from asyncrl.errors import RunError
from asyncrl.queue.core import QueueCore
from asyncrl.queue.evaluation import PromptSet
from asyncrl.queue.output import QueueOutput, StepCrashed
from asyncrl.queue.prompts import DataWorkload
from asyncrl.queue.resume import read_state, rewind
from asyncrl.queue.source_numbers import restore_source_numbers
from asyncrl.queue.workload import Workload
from asyncrl.queue.writer import RecordWriter
from asyncrl.records.checkpoints import scores_by_version
from asyncrl.role import Role
from asyncrl.trajectory import Ints
from asyncrl.wire.messages import Saved
from asyncrl.wire.sockets import Listener

LONGEST_WAIT_S = 0.05


def main(role: Role) -> None:
    data = DataWorkload(role)
    serve(role, data, data.eval_sets)


def serve(
    role: Role, workload: Workload, eval_sets: Sequence[PromptSet], last_step: float = math.inf
) -> None:
    """Run the queue until the run ends, or until `last_step` is recorded, with nothing saved."""
    gc.set_threshold(100_000)  # or the collector keeps walking through every live trajectory
    config, folder, heartbeat = role.config, role.folder, role.heartbeat
    state = read_state(folder, role.spec.resume_step)
    restore_source_numbers(state, workload.order.sizes)
    for note in rewind(folder, state, has_checkpoint=role.spec.resume_step is not None):
        heartbeat.say(note)
    tokenizer = Tokenizer.from_file(str(folder.model_files / "tokenizer.json"))

    def decode(tokens: Ints) -> str:
        return tokenizer.decode(tokens.tolist(), skip_special_tokens=True)

    core = QueueCore(config, state, workload, eval_sets, set(scores_by_version(folder)), decode)
    del state  # or the checkpoint's groups would stay in memory for the whole run
    writer = RecordWriter(folder, config, decode, heartbeat.advance)
    listener = Listener(role.key, role.spec.ip)
    listener.refused = core.refused  # listener and core share one count of refusals

    heartbeat.status = core.status(listener.address)
    heartbeat.announce_ready()
    heartbeat.beat()  # the other roles start as soon as the driver has our address
    output = QueueOutput()
    while not core.phase.is_final and heartbeat.status.step < last_step:
        received = listener.receive(0 if output.has_more else LONGEST_WAIT_S)
        output = core.advance(received, time.monotonic(), writer.unwritten_steps)
        for peer, message in output.messages:
            listener.send(peer, message)
        for record in output.records:
            writer.add(record)
            if isinstance(record, StepCrashed):
                writer.finish()
                listener.send(record.rank, Saved(record.step))
        for report in output.reports:
            heartbeat.report(report.kind, report.row)
        if output.made_progress:
            heartbeat.advance()
        heartbeat.status, heartbeat.doing = core.status(listener.address), core.waiting_for()
    heartbeat.doing = "waiting for the disk to take its last records"
    writer.finish()
    if core.failure is not None:
        heartbeat.beat()  # its status tells the driver that the fault is not the queue's own
        raise RunError(core.failure)
