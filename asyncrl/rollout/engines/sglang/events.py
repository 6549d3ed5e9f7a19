"""This module reads the events that SGLang streams, and turns them into a request's outputs."""

import base64
import math
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import msgspec
import numpy as np

from asyncrl.algo.streams.routes import STREAM as ROUTES
from asyncrl.errors import RunError
from asyncrl.models.architecture import Architecture, layers_of
from asyncrl.rollout.engines.interface import Output, Request


class BadEvent(Exception):
    """The message completes a sentence that starts with "The SGLang server"."""


class VersionSpan(msgspec.Struct):
    """One version sampled these tokens, counted from the first that this HTTP call sampled."""

    version: str
    start: int
    end: int


class EventMeta(msgspec.Struct):
    finish_reason: dict[str, Any] | None = None
    completion_tokens: int = 0  # the total over all of the call's events so far
    output_token_logprobs: list[tuple[float | None, int, None]] | None = None
    weight_versions: list[VersionSpan] = []
    routed_experts: str | None = None


class StreamEvent(msgspec.Struct):
    """An event holds the tokens that a call has sampled since its last event."""

    output_ids: list[int] = []
    meta_info: EventMeta = msgspec.field(default_factory=EventMeta)
    error: Any = None

    @property
    def finish(self) -> str | None:
        return (self.meta_info.finish_reason or {}).get("type")


_DECODER = msgspec.json.Decoder(StreamEvent)


async def read_events(response: aiohttp.ClientResponse) -> AsyncIterator[StreamEvent]:
    """Yield server-sent events. aiohttp's own reader refuses lines as long as these can be."""
    unfinished = bytearray()
    async for data in response.content.iter_any():
        unfinished += data
        if b"\n" not in data:
            continue
        *lines, unfinished = unfinished.split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                yield _DECODER.decode(line.removeprefix(b"data: "))


def take_event(
    request: Request, event: StreamEvent, received: int, model: Architecture
) -> list[Output]:
    """Add an event's tokens to the request, and return an output for each of their versions.

    `received` counts the tokens in the earlier events of the same call.
    """
    meta, tokens, finish = event.meta_info, event.output_ids, event.finish
    scored, was_aborted = meta.output_token_logprobs or [], finish == "abort"
    if was_aborted:
        # An abort's event can repeat earlier tokens. Its last new token is dropped too, because
        # SGLang has not checked whether that one ends the response.
        kept = max(meta.completion_tokens - received - 1, 0)
        tokens, scored, finish = tokens[:kept], scored[:kept], None
    if [row[1] for row in scored] != tokens:
        raise BadEvent("sent log-probabilities that do not match its tokens")
    logprobs = [math.nan if row[0] is None else row[0] for row in scored]  # JSON has no NaN
    outputs = []
    for span in meta.weight_versions:
        part = slice(max(span.start - received, 0), max(span.end - received, 0))
        if tokens[part]:
            if not span.version.isdecimal():
                raise BadEvent(f"serves {span.version}, which is no version of the learner's")
            outputs.append(Output(request.id, tokens[part], logprobs[part], int(span.version)))
    if sum(len(output.tokens) for output in outputs) != len(tokens):
        raise BadEvent("did not say which version sampled each token")
    request.extend(tokens)
    if finish == "length" and request.max_tokens > 0:
        raise RunError(
            "SGLang cut a response short, because its cache cannot hold one whole. Give it "
            "more memory (max_total_tokens, mem_fraction_static), or lower max_new_tokens."
        )
    # A request that is aborted while it waits has no routes. The next call asks for them again.
    has_routes = finish or (was_aborted and meta.routed_experts and received + len(tokens))
    streams = {}
    if has_routes and ROUTES.name in request.wanted_streams:
        dropped = meta.completion_tokens - received - len(tokens)
        streams[ROUTES.name] = _new_routes(request, meta, model, spare_rows=dropped)
        request.wanted_streams[ROUTES.name] += len(streams[ROUTES.name])
    if finish or streams:
        version = int(meta.weight_versions[-1].version)
        last = outputs.pop() if outputs else Output(request.id, [], [], version)
        outputs.append(Output(last.id, last.tokens, last.logprobs, last.version, finish, streams))
    return outputs


def known_route_rows(request: Request, model: Architecture) -> int:
    """Count the tokens at the start of the context whose routes have been reported already."""
    known = request.wanted_streams.get(ROUTES.name)
    return known // ROUTES.bytes_per_token(model) if known else 0


def _new_routes(request: Request, meta: EventMeta, model: Architecture, spare_rows: int) -> bytes:
    rows = len(request.context) - 1 - known_route_rows(request, model)
    experts = np.frombuffer(base64.b64decode(meta.routed_experts or ""), np.int32)
    if len(experts) != (rows + spare_rows) * model.layers * model.experts_per_token:
        raise BadEvent("did not send the experts of each of a request's tokens")
    routes = experts.reshape(-1, model.layers, model.experts_per_token)[:rows].astype(ROUTES.dtype)
    # A backend that hides its routes does so for every token, so a few tokens give it away.
    has_router = [layer.router is not None for layer in layers_of(model)]
    by_choice = np.sort(np.concatenate([routes[:16], routes[-16:]])[:, has_router])
    if (by_choice[..., 1:] == by_choice[..., :-1]).any():
        raise RunError(
            "SGLang reported one expert twice for a token, so its MoE backend does not record "
            "its routes. Set rollout.sglang_args.moe_runner_backend=triton, or turn "
            "learner.replay_routing off."
        )
    return routes.tobytes()
