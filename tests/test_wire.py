"""The message decoder, and weights on their way to a replica."""

import typing

import msgspec
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from asyncrl.trajectory import Floats, Ints
from asyncrl.wire import messages as m
from asyncrl.wire.codec import Refused, decode, encode, pack, sign

KEY = b"the run's key"
KINDS = typing.get_args(m.Message)

numbers = st.integers(0, 2**31 - 1)
pairs = st.lists(st.tuples(numbers, st.floats(width=32, allow_nan=False)), max_size=20)


@st.composite
def messages_of_chunks(draw):
    drawn, finish = draw(pairs), draw(st.sampled_from([None, "stop", "length"]))
    tokens, logprobs = Ints(t for t, _ in drawn).tobytes(), Floats(p for _, p in drawn).tobytes()
    chunk = m.Chunk(draw(numbers), draw(numbers), draw(numbers), tokens, logprobs, finish)
    return m.Chunks([chunk] * draw(st.integers(1, 3)))


chunks = messages_of_chunks()
scalars = st.none() | st.booleans() | numbers | st.floats() | st.text(max_size=5) | st.binary()
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))


def decodes_or_is_refused(body):
    try:
        message = decode(sign(body, KEY), KEY)
    except Refused as refusal:
        assert str(refusal) == "malformed"
    else:
        assert isinstance(message, KINDS)
        for chunk in message.chunks if isinstance(message, m.Chunks) else []:
            assert len(chunk.tokens) == len(chunk.logprobs) == 4 * chunk.length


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
        pack(["Chunks", [[0, 0, 0, bytes(8), bytes(4), None]]]),
        pack(["Chunks", [[0, 0, 0, bytes(3), bytes(3), None]]]),
        pack(["Chunks", [[0, 0, 0, [1], [0.0], None]]]),
        pack(["Report", "note", {"a": None}])[:-1] + b"\x91" * 100_000 + b"\xc0",
    ],
    ids=["uneven", "torn", "lists", "bottomless"],
)
def test_malformed(body):
    with pytest.raises(Refused, match="malformed"):
        decode(sign(body, KEY), KEY)
