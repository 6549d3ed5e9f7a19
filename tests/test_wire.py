"""The message decoder, and weights on their way to a replica."""

import time
import typing
from contextlib import closing

import msgspec
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save

from asyncrl import RunError
from asyncrl.config.schema import ModelSettings
from asyncrl.models.source import open_source
from asyncrl.trajectory import Floats, Ints
from asyncrl.weights.receiver import WeightReceiver
from asyncrl.weights.sender import WeightSender
from asyncrl.wire import messages as m
from asyncrl.wire.codec import Refused, decode, encode, pack, sign

KEY = b"the run's key"
KINDS = typing.get_args(m.Message)

numbers = st.integers(0, 2**31 - 1)
pairs = st.lists(st.tuples(numbers, st.floats(width=32, allow_nan=False)), max_size=20)
chunks = st.builds(
    lambda lease, offset, version, pairs, finish: m.Chunk(
        lease, offset, version, Ints(t for t, _ in pairs), Floats(p for _, p in pairs), finish
    ),
    *(numbers, numbers, numbers, pairs, st.sampled_from([None, "stop", "length"])),
)
scalars = st.none() | st.booleans() | numbers | st.floats() | st.text(max_size=5) | st.binary()
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))


def decodes_or_is_refused(body):
    try:
        message = decode(sign(body, KEY), KEY)
    except Refused as refusal:
        assert str(refusal) == "malformed"
    else:
        assert isinstance(message, KINDS)
        assert not isinstance(message, m.Chunk) or len(message.tokens) == len(message.logprobs)


@given(chunks)
def test_a_chunk_arrives_as_it_was_sent(chunk):
    assert decode(encode(chunk, KEY), KEY) == chunk


@given(chunks, st.data())
def test_any_changed_bit_or_other_key_is_refused(chunk, data):
    sent = bytearray(encode(chunk, KEY))
    with pytest.raises(Refused, match="unsigned"):
        decode(bytes(sent), b"another key")
    sent[data.draw(st.integers(0, len(sent) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    with pytest.raises(Refused, match="unsigned"):
        decode(bytes(sent), KEY)


@given(st.binary())
def test_signed_noise_never_crashes_the_decoder(body):
    decodes_or_is_refused(body)


@given(st.sampled_from(KINDS), st.lists(values, max_size=7))
def test_wrong_fields_never_crash_the_decoder(kind, fields):
    decodes_or_is_refused(msgspec.msgpack.encode([kind.__name__, *fields]))


@hypothesis_settings(max_examples=500)
@given(chunks, st.data())
def test_a_damaged_chunk_never_crashes_the_decoder(chunk, data):
    body = pack(chunk)
    start = data.draw(st.integers(0, len(body)))
    end = data.draw(st.integers(start, min(start + 4, len(body))))
    decodes_or_is_refused(body[:start] + data.draw(st.binary(max_size=4)) + body[end:])


@pytest.mark.parametrize(
    "body",
    [
        pack(["Chunk", 0, 0, 0, bytes(8), bytes(4), None]),
        pack(["Chunk", 0, 0, 0, bytes(3), bytes(3), None]),
        pack(["Chunk", 0, 0, 0, [1], [0.0], None]),
        pack(["Report", "note", {"a": None}])[:-1] + b"\x91" * 100_000 + b"\xc0",
    ],
    ids=["uneven", "torn", "lists", "bottomless"],
)
def test_malformed(body):
    with pytest.raises(Refused, match="malformed"):
        decode(sign(body, KEY), KEY)


@pytest.fixture
def link(task, task_folder, tmp_path):
    model = open_source(ModelSettings(path=str(task_folder / "model"))).architecture
    receiver = WeightReceiver(tmp_path / "staged", KEY, model, lambda: None)
    tensors = load_file(task_folder / "model" / "model.safetensors")
    with closing(WeightSender(KEY, "127.0.0.1")) as sender:

        def fetch(version):
            receiver.want(m.Serve(version, [sender.address]))
            while (staged := receiver.poll()) is None and receiver.is_fetching:
                time.sleep(0.01)
            return staged

        yield sender, fetch, [save({name: tensor}) for name, tensor in tensors.items()]


def test_only_the_newest_version_and_those_under_evaluation_are_held(link):
    sender, fetch, buckets = link
    for version in range(3):
        sender.offer(version, buckets, keep=version == 0)
    assert fetch(1) is None
    assert fetch(0).version == 0
    sender.release(0)
    assert fetch(0) is None
    assert {file.read_bytes() for file in fetch(2).folder.iterdir()} == set(buckets)


def test_a_version_that_lacks_a_tensor_is_never_staged(link):
    sender, fetch, buckets = link
    sender.offer(0, buckets[1:], keep=False)
    with pytest.raises(RunError, match="is missing"):
        fetch(0)
