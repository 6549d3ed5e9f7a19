"""This module turns `reward.fn` into one function of a response, and into a scorer of many."""

import functools
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncrl.config.load import suggest
from asyncrl.config.reward import RewardSettings, Term
from asyncrl.errors import ConfigError
from asyncrl.tasks.modules import resolve_module
from asyncrl.tasks.rewards import oracles, rules
from asyncrl.tasks.rewards.compare import OwnJudge, compare
from asyncrl.tasks.rewards.forms import UserReward
from asyncrl.tasks.rewards.parameters import Parameters, unfilled
from asyncrl.tasks.rewards.response import Response, Score
from asyncrl.tasks.rewards.results import as_score, check_placed
from asyncrl.tasks.rewards.scorers import GroupScorer, Scorer
from asyncrl.tasks.rewards.terms import is_remote, is_url, name_of, weighted_sum
from asyncrl.tasks.user_code import resolve_name
from asyncrl.tasks.workers.calls import FunctionLoader
from asyncrl.tasks.workers.pool import Pool, PoolLimits

BUILT_IN: dict[str, Callable[..., Any]] = {
    "math": rules.math,
    "exact": rules.exact,
    "regex": rules.regex,
    "format": rules.format,
    "overlong": rules.overlong,
    "env": rules.env,
    "none": rules.none,
    "model": oracles.RewardModel,
    "judge": oracles.judge,
    "compare": compare,
}
NEED_AN_ANSWER = ("math", "exact")
USUAL_MAX_WORKERS = 16

Reward = Callable[[Response], Score]


@dataclass(frozen=True)
class CheckedReward:
    """A checked reward can be loaded. It keeps its functions' parameters, but not the functions."""

    own: list[tuple[Term, Parameters, list[str]]]  # with the names that `args` fills

    @property
    def parameters(self) -> set[str]:
        return {name for _, parameters, _ in self.own for name in parameters.named}

    def check_columns(self, columns: Collection[str]) -> None:
        """Raise `ConfigError` unless rows with these columns have all that the functions need."""
        for term, parameters, given in self.own:
            if missing := unfilled(parameters, [*columns, *given]):
                raise ConfigError(
                    f"reward.fn: {term.fn} needs {', '.join(missing)}, which is neither in "
                    f"reward.args nor among the columns {', '.join(columns)}."
                )


def resolve_reward(settings: RewardSettings) -> None:
    """Give the reward's functions names that do not depend on the working directory."""
    for entry in settings.fn if isinstance(settings.fn, list) else [settings]:
        if isinstance(entry.fn, str):
            entry.fn = _resolve_fn(entry.fn)
        if entry.fn == "compare" and (judge := entry.args.get("fn")) is not None:
            resolve = resolve_module if _names_a_module(str(judge)) else resolve_name
            entry.args = entry.args | {"fn": resolve("reward.args.fn", str(judge))}


def _names_a_module(name: str) -> bool:
    is_file = name.endswith(".py") or ".py:" in name
    return not is_file and bool(re.fullmatch(r"\w+(\.\w+)*[.:]\w+", name))


def _resolve_fn(name: str) -> str:
    if name in BUILT_IN or is_url(name):
        return name
    if name.endswith(".py") or ".py:" in name:
        return resolve_name("reward.fn", name, default="compute_score")
    if not _names_a_module(name):
        raise ConfigError(
            "reward.fn must be file.py:function, package.module:function, a URL, or one of "
            f"{', '.join(BUILT_IN)}, not {name}.{suggest(name, BUILT_IN)}"
        )
    return resolve_module("reward.fn", name)


def needs_answer(settings: RewardSettings) -> bool:
    """Return whether the reward has a built-in rule that cannot score a row without an answer."""
    return any(x.fn in NEED_AN_ANSWER or x.compares_with == "reference" for x in settings.terms())


def is_own(term: Term) -> bool:
    """Return whether a term is the user's own code."""
    return term.fn not in BUILT_IN and not is_url(term.fn)


def check_reward(settings: RewardSettings, columns: Collection[str] | None = None) -> CheckedReward:
    """Raise ConfigError if a reward cannot be loaded, or called on rows with these columns."""
    names = [name_of(term) for term in settings.terms()]
    if len(set(names)) < len(names):
        raise ConfigError(f"reward.fn: give its entries distinct names, not {', '.join(names)}.")
    checked = CheckedReward([])
    for term in settings.terms():
        if is_own(term):
            reward = UserReward(term)
            reward.check()
            checked.own.append((term, reward.parameters, list(reward.args)))
        elif term.chat or term.batch == "group":
            raise ConfigError(f"reward.fn: batch and chat are for your own code, not {term.fn}.")
        else:
            _built_in(term)
    if columns is not None:
        checked.check_columns(columns)
    return checked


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
    made = [_built_in(term) for term in settings.terms() if is_remote(term)]
    if not made:
        return _start_workers(functools.partial(load_reward, settings), settings, start_s)

    from asyncrl.tasks.rewards.remote import RemoteScorer  # workers need not import aiohttp

    pool = None
    if len(made) < len(settings.terms()):
        pool = _start_workers(functools.partial(_load_local_terms, settings), settings, start_s)
    remote = [
        _start_workers(each.load, settings, start_s) if isinstance(each, OwnJudge) else each
        for each in made
    ]
    return RemoteScorer(settings, remote, pool, notes, say)


def group_pool(settings: RewardSettings, start_s: float, scorer: Scorer) -> GroupScorer:
    """Start a scorer of all responses to a prompt. `scorer` is what `reward_pool` gave."""
    pool = compare_all = None
    if any(term.batch == "group" for term in settings.terms()):
        pool = _start_workers(functools.partial(_load_group_terms, settings), settings, start_s)
    if comparing := [term for term in settings.terms() if term.compares_with == "group"]:
        from asyncrl.tasks.rewards.remote import RemoteScorer

        assert isinstance(scorer, RemoteScorer)
        compare_all = functools.partial(scorer.compare, comparing)
    return GroupScorer(pool, scorer, compare_all)


def _start_workers(load: FunctionLoader, settings: RewardSettings, start_s: float) -> Pool:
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
    return Pool(load, limits)


def _load_local_terms(settings: RewardSettings) -> Callable[[Response], list[Score]]:
    local = [term for term in settings.terms() if not is_remote(term)]
    functions = [_load_term(term) for term in local]
    return lambda response: [function(response) for function in functions]


def _load_group_terms(
    settings: RewardSettings,
) -> Callable[[list[Response]], dict[str, list[Score]]]:
    own = {name_of(term): UserReward(term) for term in settings.terms() if term.batch == "group"}
    return lambda responses: {name: reward(responses) for name, reward in own.items()}


def _load_term(term: Term) -> Reward:
    if term.batch == "group":
        return lambda response: response.group_scores[name_of(term)]
    if is_own(term):
        reward = UserReward(term)
        return lambda response: reward([response])[0]
    function = _built_in(term)
    if isinstance(function, oracles.RewardModel):
        function.load()
    return lambda response: check_placed(as_score(function(response), term.fn), response, term.fn)


def _built_in(term: Term) -> Any:
    """Make a built-in term or a URL's from its arguments. A remote one gives its oracle."""
    make: Any = BUILT_IN.get(term.fn) or functools.partial(oracles.service, term.fn)
    try:
        return make(**term.args)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"reward.args of {term.fn}: {error}") from None
