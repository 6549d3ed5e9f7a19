"""This module turns `reward.fn` into one function of a response, and into a scorer of many."""

import functools
import inspect
from collections.abc import Callable, Collection, Hashable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol

from asyncrl.config.load import suggest
from asyncrl.config.task import RewardSettings, Term
from asyncrl.errors import ConfigError
from asyncrl.tasks.rewards import oracles, rules
from asyncrl.tasks.rewards.forms import ANSWER_CARRIERS, TOKEN_CARRIERS, adapt, as_score
from asyncrl.tasks.rewards.response import Response, Score
from asyncrl.tasks.rewards.terms import is_remote, is_url, name_of, weighted_sum
from asyncrl.tasks.user_code import import_name, resolve_name
from asyncrl.tasks.workers.pool import Pool, PoolLimits
from asyncrl.tasks.workers.process import CallResult

BUILT_IN: dict[str, Callable[..., Any]] = {
    "math": rules.math,
    "exact": rules.exact,
    "regex": rules.regex,
    "format": rules.format,
    "overlong": rules.overlong,
    "env": rules.env,
    "model": oracles.RewardModel,
    "judge": oracles.judge,
}
NEED_AN_ANSWER = ("math", "exact")
USUAL_MAX_WORKERS = 16

Reward = Callable[[Response], Score]


class Scorer(Protocol):
    """A scorer scores responses in the background. Cancelling a future gives up its work."""

    def submit(self, response: Response, group: Hashable = None, /) -> Future[CallResult]: ...

    def close(self) -> None: ...


def resolve_reward(name: str) -> str:
    """Return the reward's name in a form that does not depend on the working directory."""
    if name in BUILT_IN or is_url(name):
        return name
    if ".py" not in name:
        raise ConfigError(
            f"reward.fn must be file.py:function, a URL, or one of {', '.join(BUILT_IN)}, "
            f"not {name}.{suggest(name, BUILT_IN)}"
        )
    return resolve_name("reward.fn", name, default="compute_score")


def needs_answer(settings: RewardSettings) -> bool:
    """Return whether the reward has a built-in rule that cannot score a row without an answer."""
    return any(term.fn in NEED_AN_ANSWER for term in settings.terms())


def uses_tokens(settings: RewardSettings) -> bool:
    """Return whether the reward may look at a response's tokens, and not only at its text."""
    return _takes(settings, TOKEN_CARRIERS) or any(t.fn == "overlong" for t in settings.terms())


def asks_for_answer(settings: RewardSettings) -> bool:
    """Return whether one of the user's reward functions has a parameter for the answer."""
    return _takes(settings, ANSWER_CARRIERS)


def check_reward(settings: RewardSettings, columns: Collection[str] | None = None) -> None:
    """Raise ConfigError if a reward cannot be loaded, or called on rows with these columns."""
    names = [name_of(term) for term in settings.terms()]
    if len(set(names)) < len(names):
        raise ConfigError(f"reward.fn: give its entries distinct names, not {', '.join(names)}.")
    for term in settings.terms():
        if is_remote(term):
            _built_in(term)
        else:
            _load_term(term, columns, for_use=False)


def load_reward(settings: RewardSettings) -> Reward:
    """Return a reward that has no remote term, as one function of a response."""
    score_terms = _load_local_terms(settings)
    return lambda response: weighted_sum(settings.terms(), score_terms(response))


def reward_pool(
    settings: RewardSettings,
    start_s: float,
    notes: Path | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> Scorer:
    """Start a scorer, whose calls take a `Response` and give a `Score`.

    `notes` is a folder that a run's replicas share. `say` is told of waits for a service.
    """
    remote = [_built_in(term) for term in settings.terms() if is_remote(term)]
    if not remote:
        return _start_workers(load_reward, settings, start_s)

    from asyncrl.tasks.rewards.remote import RemoteScorer  # workers need not import aiohttp

    is_mixed = len(remote) < len(settings.terms())
    pool = _start_workers(_load_local_terms, settings, start_s) if is_mixed else None
    return RemoteScorer(settings, remote, pool, notes, say)


def _start_workers(
    load: Callable[[RewardSettings], Callable[[Response], Any]],
    settings: RewardSettings,
    start_s: float,
) -> Pool:
    holds_a_model = any(term.fn == "model" for term in settings.terms())
    most = settings.max_workers or (1 if holds_a_model else USUAL_MAX_WORKERS)
    limits = PoolLimits(
        workers=settings.workers,
        max_workers=max(most, settings.workers),
        timeout_s=settings.timeout_s,
        timeout_setting="reward.timeout_s",
        start_s=start_s,
        retries=settings.retries,
    )
    return Pool(functools.partial(load, settings), limits)


def _load_local_terms(settings: RewardSettings) -> Callable[[Response], list[Score]]:
    local = [term for term in settings.terms() if not is_remote(term)]
    functions = [_load_term(term, None, for_use=True) for term in local]
    return lambda response: [function(response) for function in functions]


def _load_term(term: Term, columns: Collection[str] | None, for_use: bool) -> Reward:
    if term.fn not in BUILT_IN:
        return adapt(import_name("reward.fn", term.fn), term.fn, term.args, columns)
    function = _built_in(term)
    if for_use and isinstance(function, oracles.RewardModel):
        function.load()
    return lambda response: as_score(function(response), term.fn)


def _built_in(term: Term) -> Any:
    """Make a built-in term or a URL's from its arguments. A remote one is a `RemoteOracle`."""
    make: Any = BUILT_IN.get(term.fn) or functools.partial(oracles.service, term.fn)
    try:
        return make(**term.args)
    except Exception as error:
        raise ConfigError(f"reward.args of {term.fn}: {error}") from None


def _takes(settings: RewardSettings, names: Collection[str]) -> bool:
    """Return whether one of the user's functions has a parameter of these names."""
    for term in settings.terms():
        if term.fn not in BUILT_IN and not is_url(term.fn):
            function = import_name("reward.fn", term.fn)
            parameters = inspect.signature(getattr(function, "get_reward", function)).parameters
            if parameters.keys() & names:
                return True
    return False
