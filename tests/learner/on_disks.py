"""Each rank runs these functions, in which the real learner ends a run on a disk that we watch."""

import errno
import io
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch.distributed as dist

from asyncrl import ConfigError
from asyncrl.records import checkpoints
from asyncrl.records.folder import RunFolder
from asyncrl.role import Role
from asyncrl.weights.buffers import Buffers

LARGE_FILES = (".distcp", ".safetensors")


def new_learner(config, model, root, attempt=0, resume_step=None, unscored=()):
    """Make a learner whose queue, replicas, heartbeat and parity check are mocks."""
    from asyncrl.learner import loop, versions

    facts = SimpleNamespace(
        stored=Path(config.model.path), architecture=model, trains_on_images=False, companions={}
    )
    spec = SimpleNamespace(index=dist.get_rank(), model=facts, queue=None, attempt=attempt)
    spec.ip, spec.staging_dir = "", root
    spec.resume_step, spec.unscored = resume_step, list(unscored)
    sender = mock.Mock(address="nowhere", offer=lambda _, buckets, keep: list(buckets))
    sender.buffers = Buffers()
    with (
        mock.patch.object(loop, "Connection"),
        mock.patch.object(loop, "check_against_transformers"),
        mock.patch.object(versions, "WeightSender", return_value=sender),
    ):
        return loop.Learner(Role(spec, config, RunFolder(root), b"key", mock.Mock()))


def disk_with(before_write):
    """Call `before_write(path)` whenever bytes of a large file are about to reach the disk."""
    usual_open = Path.open

    class File(io.FileIO):
        def write(self, content):
            before_write(Path(self.name))
            return super().write(content)

    def open_file(path, mode="r", *arguments, **options):
        if mode == "wb" and path.suffix in LARGE_FILES:
            return io.BufferedWriter(File(path, "wb"))
        return usual_open(path, mode, *arguments, **options)

    return mock.patch.object(Path, "open", open_file)


def progress_for_each_file(config, model, root):
    """Return how often progress was reported while each large file was open."""
    learner, counts, usual_open = new_learner(config, model, root), {}, Path.open
    files = {}

    def open_file(path, mode="r", *arguments, **options):
        file = usual_open(path, mode, *arguments, **options)
        if mode == "wb" and path.suffix in LARGE_FILES:
            files[path.name], counts[path.name] = file, 0
        return file

    def advance():
        for name, file in list(files.items()):
            counts[name] += not file.closed

    learner.heartbeat.advance.side_effect = advance
    with mock.patch.object(Path, "open", open_file):
        learner._finish(None)  # alone first, so that no file is open beside another
        learner._finish(0)
    return counts


def finishes_with_one_slow_rank(config, model, root, timeout_s):
    """The last rank's disk takes longer for each large file than collectives may wait."""
    from asyncrl.learner import loop, setup

    seen = set()

    def wait_once(path):
        if dist.get_rank() == dist.get_world_size() - 1 and path not in seen:
            seen.add(path)
            time.sleep(2 * timeout_s)

    with ExitStack() as stack:
        short = mock.Mock(return_value=timedelta(seconds=timeout_s))
        for module in (loop, setup):
            stack.enter_context(mock.patch.object(module, "collective_timeout", short, create=True))
        # The pool would hand out earlier groups, which have their own timeouts.
        stack.enter_context(mock.patch.object(dist, "new_group", dist.distributed_c10d.new_group))
        learner = new_learner(config, model, root)
        stack.enter_context(disk_with(wait_once))
        try:
            learner._finish(0)
        except RuntimeError as error:
            return error
    return None


def errno_of_a_full_disk(config, model, root, writes_that_fit):
    """The last rank's disk refuses one write, and every rank returns the error that it gets."""
    learner, writes = new_learner(config, model, root), []

    def fill(path):
        writes.append(path)
        if dist.get_rank() == dist.get_world_size() - 1 and len(writes) == writes_that_fit + 1:
            raise OSError(errno.ENOSPC, "No space left on device")

    with disk_with(fill):
        try:
            learner._finish(None)
        except OSError as error:
            return error.errno


def save_as(config, model, root, step):
    """Write the learner's part of a checkpoint, and return the folder of its draft."""
    learner = new_learner(config, model, root)
    learner.trainer.version = step
    learner._finish(None)
    return checkpoints.draft_of(learner.folder, step)


def refusal_to_start(config, model, root, options):
    try:
        new_learner(config, model, root, **options)
    except ConfigError as error:
        return error
    return None
