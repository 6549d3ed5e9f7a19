"""The embedded teacher gathers the requests that wait, and scores them one pack at a time."""

import asyncio
import contextlib
import queue
import time
from concurrent.futures import Future, InvalidStateError

import msgspec
import numpy as np
from aiohttp import web

from asyncrl.rollout.teacher.model import ScoredSequence, TeacherModel
from asyncrl.rollout.teacher.protocol import PrefillReply, PrefillRequest
from asyncrl.wire.heartbeat import HeartbeatSender

IDLE_S = 0.1
GATHER_S = 0.01  # Responses that end together arrive one by one, and should share a pack.

WaitingSequence = tuple[ScoredSequence, Future[list[float]]]


class EmbeddedTeacher:
    """This `TeacherBackend` runs a transformers model on the main thread."""

    def __init__(self, model: TeacherModel, context: int, heartbeat: HeartbeatSender) -> None:
        self._model, self._context, self._heartbeat = model, context, heartbeat
        self._arrivals: queue.SimpleQueue[WaitingSequence] = queue.SimpleQueue()
        self._waiting: list[WaitingSequence] = []  # the oldest first

    async def answer(self, body: bytes) -> web.Response:
        request = msgspec.json.decode(body, type=PrefillRequest)
        tokens = np.array(request.input_ids, np.int32)
        if len(tokens) > self._context:
            text = f"{len(tokens)} tokens are beyond the context of {self._context}"
            return web.Response(status=400, text=text)
        future = Future[list[float]]()
        self._arrivals.put((ScoredSequence(tokens, request.logprob_start_len + 1), future))
        reply = PrefillReply.of(await asyncio.wrap_future(future))
        return web.Response(body=msgspec.json.encode(reply), content_type="application/json")

    def work_once(self) -> None:
        self._gather()
        self._heartbeat.has_work = bool(self._waiting)
        self._heartbeat.doing = f"scoring {len(self._waiting)} sequences"
        if not self._waiting:
            return
        scored = self._model.score_one_pack([sequence for sequence, _ in self._waiting])
        for index, logprobs in scored.items():
            with contextlib.suppress(InvalidStateError):  # The caller may hang up at any moment.
                self._waiting[index][1].set_result(logprobs)
        self._heartbeat.advance()

    def _gather(self) -> None:
        if all(future.done() for _, future in self._waiting):
            with contextlib.suppress(queue.Empty):
                self._waiting = [self._arrivals.get(timeout=IDLE_S)]
                time.sleep(GATHER_S)
        self._waiting += [self._arrivals.get() for _ in range(self._arrivals.qsize())]
        self._waiting = [entry for entry in self._waiting if not entry[1].done()]
