"""This module chooses which settings are simulated, and which of them is recommended."""

import functools
import gc
import math
import multiprocessing
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace

from asyncrl.commands.plan.costs import Costs
from asyncrl.commands.plan.memory import LearnerFit
from asyncrl.commands.plan.outcome import Choice, Outcome
from asyncrl.commands.plan.simulate import simulate
from asyncrl.commands.plan.workload import GroupShape
from asyncrl.config import Config
from asyncrl.config.distillation import teacher_devices
from asyncrl.config.schema import obstacle_to_split
from asyncrl.config.staleness import Overdue
from asyncrl.errors import ConfigError
from asyncrl.launch.placement import devices_of

LEARNER_SHARES = (1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4)
EXTRA_LEADS = (0, 1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32)  # each is added to publish_every - 1
BOUNDS = (0, 1, 2, 4, 8, 16, 24, 32, 48, 64)
FIRST_EXTRA_BOUND = 16  # a looser bound takes longer to simulate, so it is tried only if this binds
USUAL_MEAN_LAG = 4.5  # no higher mean lag is recommended, unless the configured bound allows it
GOOD_ENOUGH = 0.9  # the fraction of the best throughput, within that mean lag, that suffices
WORTH_A_CHANGE = 1.03  # another publish_every, max_running or bound must gain this factor
MOST_WORKERS = 16
LARGEST_BOUND = 128  # a simulation runs for twice as many steps as its bound

Run = Callable[[Iterable[Choice]], list[Outcome]]


@dataclass(frozen=True)
class Forecast:
    """A forecast holds the outcomes that `asyncrl plan` compares."""

    synchronous: Outcome
    configured: Outcome | None  # None if the configured layout does not fit the GPUs
    recommended: Outcome
    choices: list[Outcome]  # every outcome that was simulated, except the synchronous one
    unfit_copies: list[int]  # values of learner.data_parallel that were left out for their memory


def forecast(
    config: Config,
    costs: Costs,
    workload: list[GroupShape],
    gpus: int,
    fit: LearnerFit | None = None,
) -> Forecast:
    """Search the settings under `wait`, and try the other rules at the configured bound."""
    staleness, rollout, learner = config.staleness, config.rollout, config.learner
    if staleness.max_lag > LARGEST_BOUND:
        raise ConfigError(f"The planner takes a staleness.max_lag of at most {LARGEST_BOUND}.")
    configured = Choice(
        rollout.replicas,
        learner.data_parallel,
        staleness.max_lag,
        staleness.overdue,
        staleness.lead,
        staleness.publish_every,
        rollout.max_running,
    )
    splits = gpu_splits(config, gpus)
    unfit = fit.unfit_among([copies for _, copies in splits]) if fit else []
    splits = [split for split in splits if split[1] not in unfit]
    can_run = devices_of(config) <= gpus and (not fit or fit.holds_state(learner.data_parallel))
    least = staleness.publish_every - 1
    shared = gpus - teacher_devices(config)
    synchronous = replace(
        configured,
        replicas=shared // rollout.tensor_parallel,
        data_parallel=shared // (learner.ranks // learner.data_parallel),
        max_lag=least,
        overdue="wait",
        lead=least,
        colocated=True,
    )
    rules: list[Overdue] = ["wait", "split", "drop", "allow"]
    if obstacle_to_split(config):
        rules.remove("split")

    results: dict[Choice, Outcome] = {}
    workers = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, _remember, (config, costs, workload)) as pool:

        def run(choices: Iterable[Choice]) -> list[Outcome]:
            wanted = list(dict.fromkeys(choices))
            new = [choice for choice in wanted if choice not in results]
            results.update(zip(new, pool.map(_simulate, new), strict=True))
            return [results[choice] for choice in wanted]

        start = replace(configured, overdue="wait", lead="auto")
        recommended = _search(run, [replace(start, replicas=r, data_parallel=c) for r, c in splits])
        layout = recommended.choice
        start = replace(start, replicas=layout.replicas, data_parallel=layout.data_parallel)
        # With a lower bound, no group would ever be overdue.
        start = replace(start, max_lag=max(staleness.max_lag, least + 1))
        run([synchronous, *(replace(start, overdue=x) for x in rules), *[configured] * can_run])
    baseline = results.pop(synchronous)
    as_configured = results[configured] if can_run else None
    return Forecast(baseline, as_configured, recommended, list(results.values()), unfit)


def _search(run: Run, layouts: list[Choice]) -> Outcome:
    """Find the most throughput, and then the lowest lag and bound that keep nearly all of it."""
    every, configured_bound = layouts[0].publish_every or 1, layouts[0].max_lag
    bound = max(min(every - 1 + FIRST_EXTRA_BOUND, BOUNDS[-1]), every)
    by_split = run(replace(choice, max_lag=bound) for choice in layouts)
    loosest = max(BOUNDS[-1], configured_bound)
    if _fastest(by_split).groups_overdue and bound < loosest:
        by_split = run(replace(choice, max_lag=loosest) for choice in layouts)
    runners_up = sorted(by_split, key=lambda outcome: -outcome.tokens_per_s)[:2]

    best, running = runners_up[0], layouts[0].max_running or 1
    periods = [x for x in (every // 2, 2 * every, 4 * every) if 1 <= x <= best.choice.max_lag]
    best = _if_better(best, run(replace(best.choice, publish_every=x) for x in periods))
    sizes = [x for x in (running // 2, 2 * running, 4 * running) if x]
    best = _if_better(best, run(replace(best.choice, max_running=x) for x in sizes))

    # At a lower lead, the second split or the configured period may be the faster.
    most_lag = max(USUAL_MEAN_LAG, configured_bound)
    by_lead = run(x for outcome in (best, *runners_up) for x in _fixed_leads(outcome, most_lag))
    fresh = [outcome for outcome in [*by_lead, best] if outcome.mean_lag <= most_lag]
    fresh = fresh or [min([*by_lead, best], key=lambda outcome: outcome.mean_lag)]
    needed = GOOD_ENOUGH * _fastest(fresh).tokens_per_s
    enough = [outcome for outcome in fresh if outcome.tokens_per_s >= needed]
    chosen = min(enough, key=lambda x: (round(2 * x.mean_lag), -x.tokens_per_s))

    # One slow group can sway a simulation, so a bound counts only if all looser ones do too.
    needed = chosen.tokens_per_s / WORTH_A_CHANGE
    bounds = [bound for bound in BOUNDS if chosen.mean_lead <= bound < chosen.choice.max_lag]
    for outcome in run(replace(chosen.choice, max_lag=bound) for bound in reversed(bounds)):
        if outcome.tokens_per_s < needed or outcome.mean_lag > max(most_lag, chosen.mean_lag):
            break
        chosen = outcome
    return chosen


def _fixed_leads(automatic: Outcome, most_lag: float) -> list[Choice]:
    """List the leads up to the one that `auto` found, as far as their lag may be acceptable."""
    choice = automatic.choice
    least = (choice.publish_every or 1) - 1
    most = min(automatic.mean_lead + 1, 2 * most_lag, choice.max_lag)
    leads = [least + extra for extra in EXTRA_LEADS if most / 8 <= least + extra <= most]
    return [replace(choice, lead=lead) for lead in leads]


def _fastest(outcomes: list[Outcome]) -> Outcome:
    return max(outcomes, key=lambda outcome: outcome.tokens_per_s)


def _if_better(present: Outcome, others: list[Outcome]) -> Outcome:
    """Return the first of the others that is worth the change and nearly the fastest of them."""
    top = _fastest([present, *others]).tokens_per_s
    return next(x for x in [present, *others] if x.tokens_per_s * WORTH_A_CHANGE >= top)


def gpu_splits(config: Config, gpus: int) -> list[tuple[int, int]]:
    """List the splits as replicas and data-parallel copies, each of the configured size."""
    learner, replica = config.learner, config.rollout.tensor_parallel
    copy = learner.ranks // learner.data_parallel
    in_stage = copy // learner.pipeline_parallel
    together = learner.expert_parallel // math.gcd(learner.expert_parallel, in_stage)
    splits, teachers = set(), teacher_devices(config)
    for share in LEARNER_SHARES:
        copies = max(1, round((gpus - teachers) * share / copy / together)) * together
        if (replicas := (gpus - teachers - copies * copy) // replica) >= 1:
            splits.add((replicas, copies))
    if not splits:
        least = together * copy + replica + teachers
        roles = (
            "One learner, one replica and the teacher"
            if teachers
            else "One learner and one replica"
        )
        raise ConfigError(f"{roles} need {least} GPUs, and --gpus is {gpus}.")
    return sorted(splits, reverse=True)


_task: list[functools.partial[Outcome]] = []  # in a worker, so that the workload is sent once


def _remember(config: Config, costs: Costs, workload: list[GroupShape]) -> None:
    gc.disable()  # collecting would take a third of the time, so it runs between simulations
    _task.append(functools.partial(simulate, config, costs, workload))


def _simulate(choice: Choice) -> Outcome:
    gc.collect()
    return _task[0](choice)
