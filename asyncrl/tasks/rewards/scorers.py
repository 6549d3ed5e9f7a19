"""Scorers score in the background: one response at a time, or all responses to a prompt."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from concurrent.futures import Future, InvalidStateError
from dataclasses import replace
from typing import Protocol

from asyncrl.tasks.rewards.response import Response
from asyncrl.tasks.workers.calls import CallResult
from asyncrl.tasks.workers.pool import Pool


class Scorer(Protocol):
    """A scorer scores responses in the background. Cancelling a future gives up its work."""

    def submit(self, response: Response, group: Hashable = None, /) -> Future[CallResult]: ...

    def close(self) -> None: ...


class GroupScorer:
    """This scorer runs the terms that need a whole group, and then `scorer` for the rest.

    `pool` calls the terms with `batch: group`, and `compare` has a judge compare the responses.
    """

    def __init__(
        self,
        pool: Pool | None,
        scorer: Scorer,
        compare: Callable[[list[Response]], Future[CallResult]] | None = None,
    ) -> None:
        self._pool, self._scorer = pool, scorer
        self._starts = [start for start in (pool and pool.submit, compare) if start]

    def submit(self, responses: list[Response]) -> Future[CallResult]:
        """Start to score a prompt's responses. The result is a list of scores, or one error."""
        whole: Future[CallResult] = Future()
        score_each = functools.partial(self._score_each, whole, responses)
        _then(whole, [start(responses) for start in self._starts], score_each)
        return whole

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def _score_each(
        self, whole: Future[CallResult], responses: list[Response], results: list[CallResult]
    ) -> None:
        by_name = {name: scores for result in results for name, scores in result.value.items()}
        futures = []
        for place, response in enumerate(responses):
            scores = {name: scores[place] for name, scores in by_name.items()}
            futures.append(self._scorer.submit(replace(response, group_scores=scores), whole))

        def finish(each: list[CallResult]) -> None:
            retries = sum(result.retries for result in results + each)
            whole.set_result(CallResult([result.value for result in each], retries=retries))

        _then(whole, futures, finish)


def _then(
    whole: Future[CallResult],
    parts: list[Future[CallResult]],
    go_on: Callable[[list[CallResult]], None],
) -> None:
    """Go on when all parts have succeeded. A failed part ends `whole`, which ends the rest."""

    def part_ended(part: Future[CallResult]) -> None:
        with contextlib.suppress(InvalidStateError):  # `whole` may be cancelled at any moment
            try:
                if part.cancelled():
                    whole.cancel()
                elif part.result().error is not None:
                    whole.set_result(part.result())
                elif next(countdown) == 1:
                    go_on([each.result() for each in parts])
            except Exception as error:
                whole.set_exception(error)

    countdown = iter(range(len(parts), 0, -1))  # one step of it is atomic among threads
    whole.add_done_callback(lambda _: [part.cancel() for part in parts])
    for part in parts:
        part.add_done_callback(part_ended)
