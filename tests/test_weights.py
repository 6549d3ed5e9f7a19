"""These tests send versions to a fleet whose hosts are labels: all receivers are in one process."""

import os
import time
from contextlib import ExitStack, closing
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, load_file

from asyncrl import RunError
from asyncrl.config.schema import ModelSettings
from asyncrl.models.source import open_architecture
from asyncrl.queue.replicas import Replicas
from asyncrl.weights import shared_files
from asyncrl.weights.adapters import adapter_bucket, merge
from asyncrl.weights.buckets import as_buckets, tensors_in
from asyncrl.weights.buffers import Buffers
from asyncrl.weights.delta import apply_delta, make_delta
from asyncrl.weights.receiver import ReceiverLocation, WeightReceiver
from asyncrl.weights.relays import relay_chains
from asyncrl.weights.sender import WeightSender
from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Connection

KEY = b"key"


class Fleet:
    def __init__(self, stack, folder, model_folder):
        self.stack, self.folder = stack, folder
        self.model = open_architecture(ModelSettings(path=str(model_folder)))
        self.tensors = load_file(model_folder / "model.safetensors")
        self.senders = [stack.enter_context(closing(WeightSender(KEY, "127.0.0.1"))) for _ in "ab"]
        self.receivers = []
        self.version = -1

    def add(self, *hosts):
        for host in hosts:
            location = ReceiverLocation(self.folder / str(len(self.receivers)), "127.0.0.1", host)
            receiver = WeightReceiver(location, KEY, self.model, lambda: None)
            self.receivers.append((host, self.stack.enter_context(closing(receiver))))

    def publish(self, change=1e-6, keep=False, edit=lambda tensors: tensors):
        self.version += 1
        for tensor in self.tensors.values():
            tensor += change * torch.randn_like(tensor)
        tensors = edit(list(self.tensors.items()))
        for stage, sender in enumerate(self.senders):
            allocate = sender.buffers.for_next_version()
            buckets = as_buckets(tensors[stage :: len(self.senders)], "bfloat16", 15_000, allocate)
            sender.offer(self.version, buckets, keep)

    def inodes(self, number=0):
        return {file.stat().st_ino for file in self.folders[number].glob("*.safetensors")}

    def deliver(self, version=None, without=()):
        """Return each receiver's folder or None, and the bytes that the learner sent."""
        before = sum(sender.bytes_sent for sender in self.senders)
        sources, results = [sender.address for sender in self.senders], {}
        chains = relay_chains([(host, receiver.relay) for host, receiver in self.receivers])
        waiting = {n: x for n, (_, x) in enumerate(self.receivers) if n not in without}
        for number, receiver in waiting.items():
            receiver.want(
                m.Serve(self.version if version is None else version, sources, chains[number])
            )
        while len(results) < len(waiting):
            for number in waiting.keys() - results.keys():
                staged = waiting[number].poll()
                if staged or not waiting[number].is_fetching:
                    results[number] = staged and staged.weights
            time.sleep(0.002)
        self.folders = [results[number] for number in waiting]
        time.sleep(0.02)  # a sender counts its bytes once they are gone
        return sum(sender.bytes_sent for sender in self.senders) - before

    def assert_exact(self):
        for folder in self.folders:
            staged = {k: x for file in folder.iterdir() for k, x in load_file(file).items()}
            assert staged.keys() == self.tensors.keys()
            assert all(torch.equal(staged[k], x.bfloat16()) for k, x in self.tensors.items())


@pytest.fixture
def fleet(task, task_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("asyncrl.weights.bucket_server.PIECE_BYTES", 5000)
    torch.manual_seed(0)
    with ExitStack() as stack:
        yield Fleet(stack, tmp_path, task_folder / "model")


@given(st.dictionaries(st.integers(0, 999), st.integers(0, 2**16 - 1), max_size=200))
def test_a_delta_rebuilds_any_change_exactly(changes):
    old = np.random.default_rng(0).integers(0, 256, 2000, np.uint8)
    new = old.copy()
    new.view(np.uint16)[list(changes)] = list(changes.values())
    apply_delta(old, make_delta(old, new))
    assert old.tobytes() == new.tobytes()


def test_a_delta_spans_blocks_and_long_gaps():
    rng = np.random.default_rng(0)
    old = rng.integers(0, 256, 2 * (2**21 + 3), np.uint8)
    new = old.copy()
    new.view(np.uint16)[[*rng.integers(0, 2**20, 100_000), 2**21 + 2]] += 40_000
    apply_delta(old, make_delta(old, new))
    assert old.tobytes() == new.tobytes()


def test_a_buffer_is_used_again_once_nobody_reads_it():
    buffers = Buffers()
    first = buffers.for_next_version()(1000)
    address, being_sent = first.ctypes.data, first[10:20]
    del first
    second = buffers.for_next_version()(1000)
    assert second.ctypes.data != address
    del being_sent
    assert buffers.for_next_version()(1000).ctypes.data == address


def test_a_link_that_is_made_as_its_owner_claims_the_file_is_undone(tmp_path, monkeypatch):
    theirs, ours, usual_link = tmp_path / "theirs", tmp_path / "ours", os.link
    theirs.touch()

    def link_too_late(source, path):
        assert shared_files.claim(source, tmp_path / "renamed")
        usual_link(tmp_path / "renamed", path)

    monkeypatch.setattr(os, "link", link_too_late)
    assert not shared_files.link(theirs, ours)
    assert not ours.exists()


def test_a_host_patches_its_files_unless_a_replica_still_links_to_them(fleet):
    fleet.add(*"aa")
    fleet.publish()
    fleet.deliver()
    first, lagging = fleet.inodes(), fleet.folders[1]
    before = {file: file.read_bytes() for file in lagging.iterdir()}
    fleet.publish()
    fleet.deliver(without=[1])
    second = fleet.inodes()
    assert second.isdisjoint(first)
    assert {file: file.read_bytes() for file in lagging.iterdir()} == before
    for change in (1e-6, 1.0):
        fleet.publish(change)
        fleet.deliver(without=[1])
        fleet.assert_exact()
        assert fleet.inodes() == second


def test_with_lora_only_adapters_travel_and_a_host_merges_once(fleet):
    fleet.add(*"aab")
    halves = [list(fleet.tensors.items())[source::2] for source in (0, 1)]
    frozen = [list(as_buckets(half, "float32", 30_000)) for half in halves]
    for skipped in (0, 0, 1):
        fleet.version += 1 + skipped
        adapter_bytes = 0
        for sender, half, buckets in zip(fleet.senders, halves, frozen, strict=True):
            factors = {
                name: (torch.randn(2, weight.shape[1]), torch.randn(len(weight), 2))
                for name, weight in half
                if "proj.weight" in name
            }
            sender.offer(fleet.version, [*buckets, adapter_bucket(factors, 0.5, "bfloat16")], False)
            adapter_bytes += len(adapter_bucket(factors, 0.5, "bfloat16"))
            merged = {name: dict(half)[name] + 0.5 * (b @ a) for name, (a, b) in factors.items()}
            fleet.tensors |= merged
        sent = fleet.deliver()
        assert (sent == adapter_bytes) == (fleet.version > 0)
        fleet.assert_exact()
        assert fleet.inodes(0) == fleet.inodes(1) != fleet.inodes(2)
    stored = [bucket for sender in fleet.senders for bucket in sender.stored(fleet.version)]
    final = {name: x for bucket in stored for name, x in tensors_in(bucket).items()}
    assert all(torch.equal(final[name], x.bfloat16()) for name, x in fleet.tensors.items())


def test_float32_tensors_stay_so_in_a_bucket_and_in_its_merged_twin():
    tensors = {"odd": torch.randn(3, 1), "bias": torch.randn(4)}
    (bucket,) = as_buckets(tensors.items(), "bfloat16", 30_000, in_float32={"bias"})
    for content in (bucket, merge(bucket, adapter_bucket({}, 1.0, "bfloat16"))):
        found = load(content.tobytes())
        assert found["odd"].equal(tensors["odd"].bfloat16())
        assert (found["bias"].dtype, found["bias"].equal(tensors["bias"])) == (torch.float32, True)


def test_deltas_where_they_help_and_full_copies_elsewhere(fleet):
    fleet.add("a")
    sent = []
    for changes in ([0], [1e-6], [0], [1.0], [1e-6, 1e-6], [1e-6]):  # with two, it falls behind
        for change in changes:
            fleet.publish(change)
        sent.append(fleet.deliver())
        fleet.assert_exact()
    assert [size == sent[0] for size in sent] == [True, False, False, True, True, False]
    assert max(sent[1], sent[2], sent[5]) < sent[0] / 20


def test_on_one_host_a_replica_links_to_the_learners_files(fleet, tmp_path):
    folders = [tmp_path / name for name in "ab"]
    for stage, folder in enumerate(folders):
        folder.mkdir()
        sender = WeightSender(KEY, "127.0.0.1", buffers=Buffers(folder=folder))
        fleet.senders[stage] = fleet.stack.enter_context(closing(sender))
    fleet.add("127.0.0.1")
    inodes = []
    for keep in (True, False, False, False):
        fleet.publish(0.1, keep)
        fleet.deliver()
        fleet.assert_exact()
        inodes.append(fleet.inodes())
        if keep:
            kept = [bucket.tobytes() for bucket in fleet.senders[0].stored(0)]
    assert {file.stat().st_nlink for file in fleet.folders[0].iterdir()} == {2}
    assert inodes[3] == inodes[1] != inodes[2]
    assert len(list(folders[0].iterdir())) == 3 * len(kept)
    assert [bucket.tobytes() for bucket in fleet.senders[0].stored(0)] == kept

    fleet.receivers.clear()
    fleet.folder = folders[0]
    fleet.add("elsewhere")
    assert fleet.deliver() > 0
    fleet.assert_exact()


def test_buckets_that_cannot_be_shared_go_by_socket(fleet, tmp_path):
    sender = WeightSender(KEY, "127.0.0.1", buffers=Buffers(folder=tmp_path / "absent"))
    fleet.senders[0] = fleet.stack.enter_context(closing(sender))
    fleet.add("127.0.0.1")
    fleet.publish()
    fleet.deliver()
    fleet.assert_exact()


def test_a_damaged_copy_is_replaced_by_a_full_one(fleet):
    fleet.add("a", "b")
    fleet.publish()
    fleet.deliver()
    file = next(fleet.folders[0].iterdir())
    file.write_bytes(file.read_bytes()[:-2] + b"\x12\x34")
    fleet.publish()
    assert fleet.deliver() > file.parent.joinpath(file.name.replace("n0", "n1")).stat().st_size
    fleet.assert_exact()


def test_the_learner_sends_one_copy_and_a_host_holds_one(fleet):
    fleet.add(*"aabcdeeef")
    fleet.publish()
    full = fleet.deliver()
    assert full == sum(file.stat().st_size for file in fleet.folders[0].iterdir())
    assert sum(receiver.server.bytes_sent for _, receiver in fleet.receivers) == 5 * full
    fleet.publish()
    delta = fleet.deliver()
    assert sum(receiver.server.bytes_sent for _, receiver in fleet.receivers) == 5 * (full + delta)
    fleet.assert_exact()
    copies = {
        frozenset(file.stat().st_ino for file in folder.iterdir()) for folder in fleet.folders
    }
    assert len(copies) == 6


def test_a_connection_serves_many_buckets_and_ends_with_its_version(fleet, monkeypatch):
    connections = []

    def connect(*arguments):
        connections.append(Mock(wraps=Connection(*arguments)))
        return connections[-1]

    monkeypatch.setattr("asyncrl.weights.upstream.Connection", connect)
    monkeypatch.setattr("asyncrl.weights.receiver.worker_threads", lambda: 1)
    fleet.add("a")
    del fleet.senders[1]
    fleet.publish()
    fleet.deliver()
    fleet.assert_exact()
    assert len(fleet.inodes()) > 2
    (only,) = connections
    only.close.assert_called_once()


@pytest.mark.parametrize("dead", [0, 1])
def test_a_dead_relay_is_passed_over(fleet, monkeypatch, dead):
    monkeypatch.setattr("asyncrl.weights.upstream.RELAY_TIMEOUT_S", 0.3)
    fleet.add(*"abcdb")
    fleet.receivers[dead][1].server.close()
    fleet.publish()
    fleet.deliver(without=[dead])
    fleet.assert_exact()


def test_the_queue_passes_over_replicas_that_are_lost_or_evaluating():
    replicas = Replicas()
    for name, host in zip("abcd", "xxyz", strict=True):
        replicas.join(name.encode(), m.ReplicaHello(name, 0, host, relay=name))

    def orders(*arguments):
        return {
            x.name: (x.told_to_serve, "".join(x.relays))
            for x in replicas.new_orders(*arguments, now=0)
        }

    assert orders(1, {}) == {"a": (1, ""), "b": (1, "a"), "c": (1, "a"), "d": (1, "a")}
    assert orders(2, {"a": 1}) == {"b": (2, ""), "c": (2, "b"), "d": (2, "b")}
    replicas.evict("b", 0)
    assert orders(2, {"a": 1}) == {"c": (2, ""), "d": (2, "c")}


def test_only_the_newest_version_and_those_under_evaluation_are_held(fleet):
    fleet.add("a")
    for version in range(3):
        fleet.publish(keep=version == 0)
    assert (fleet.deliver(1), fleet.folders) == (0, [None])
    assert fleet.deliver(0) > 0
    fleet.add("b")
    for sender in fleet.senders:
        sender.release(0)
    del fleet.receivers[0]
    assert (fleet.deliver(0), fleet.folders) == (0, [None])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors[1:], "is missing"),
        (lambda tensors: [tensors[0], *tensors], "came 2 times"),
        (lambda tensors: [*tensors, ("stray", torch.ones(2))], "stray is unknown"),
    ],
)
def test_a_version_with_other_tensors_is_never_staged(fleet, edit, message):
    fleet.add("a")
    fleet.publish(edit=edit)
    with pytest.raises(RunError, match=message):
        fleet.deliver()
