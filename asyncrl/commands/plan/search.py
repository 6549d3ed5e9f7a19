"""Which choices are simulated, and which is recommended."""

import functools
import gc
import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace

from asyncrl.commands.plan.costs import Costs
from asyncrl.commands.plan.outcome import Choice, Outcome
from asyncrl.commands.plan.simulate import simulate
from asyncrl.commands.plan.workload import GroupShape
from asyncrl.config import Config
from asyncrl.config.schema import Overdue, obstacle_to_split
from asyncrl.errors import ConfigError
from asyncrl.launch.placement import devices_of

LEARNER_SHARES = (1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4)
EXTRA_LAGS = (0, 1, 2, 4, 8)
GOOD_ENOUGH = 0.9  # of the best throughput under a hard bound
MOST_WORKERS = 16
LARGEST_BOUND = 128  # a simulation takes twice as many steps


@dataclass(frozen=True)
class Forecast:
    """A forecast holds the outcomes that `asyncrl plan` compares."""

    synchronous: Outcome
    configured: Outcome | None  # if its layout fits the GPUs
    by_split: list[Outcome]
    by_rule: list[Outcome]
    recommended: Outcome


def forecast(config: Config, costs: Costs, workload: list[GroupShape], gpus: int) -> Forecast:
    """Find the best splits at one bound, and then try all bounds and rules on those."""
    staleness, rollout, learner = config.staleness, config.rollout, config.learner
    if staleness.max_lag > LARGEST_BOUND:
        raise ConfigError(f"The planner takes a staleness.max_lag of at most {LARGEST_BOUND}.")
    splits = gpu_splits(config, gpus)
    least = staleness.publish_every - 1
    stride = max(1, staleness.publish_every // 4)
    bounds = sorted({least + stride * extra for extra in EXTRA_LAGS} | {staleness.max_lag})
    first_bound = staleness.max_lag if staleness.max_lag > least else least + 2 * stride
    rules: list[Overdue] = ["wait", "split", "drop", "allow"]
    if obstacle_to_split(config):
        rules.remove("split")

    copies = gpus // (learner.ranks // learner.data_parallel)
    synchronous = Choice(gpus // rollout.tensor_parallel, copies, least, "wait", colocated=True)
    configured = Choice(
        rollout.replicas, learner.data_parallel, staleness.max_lag, staleness.overdue
    )
    fits = devices_of(config) <= gpus
    by_split = [Choice(*split, first_bound, rule) for rule in rules[:2] for split in splits]
    results: dict[Choice, Outcome] = {}
    workers = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, _remember, (config, costs, workload)) as pool:

        def run_new(choices: list[Choice]) -> None:
            new = sorted(set(choices) - results.keys(), key=lambda choice: -choice.max_lag)
            results.update(zip(new, pool.map(_simulate, new), strict=True))

        def run(choices: list[Choice]) -> list[Outcome]:
            run_new([choice for choice in choices if choice.overdue == rules[1]])
            for choice in choices:  # where no group was overdue, the rule makes no difference
                twin = results.get(replace(choice, overdue=rules[1]))
                if twin is not None and not twin.groups_overdue:
                    results[choice] = replace(twin, choice=choice)
            run_new(choices)
            return [results[choice] for choice in choices]

        run([synchronous, *by_split, *[configured] * fits])
        waiting, hurrying = (_fastest(run(by_split), rule) for rule in rules[:2])
        by_rule = run(
            [
                replace(waiting if rule == "wait" else hurrying, max_lag=bound, overdue=rule)
                for bound in bounds
                for rule in (rules if bound > least else rules[:1])  # else none is ever overdue
            ]
        )
    candidates = [outcome for choice, outcome in results.items() if not choice.colocated]
    return Forecast(
        results[synchronous],
        results[configured] if fits else None,
        [results[choice] for choice in by_split],
        by_rule,
        _recommend(candidates),
    )


def gpu_splits(config: Config, gpus: int) -> list[tuple[int, int]]:
    """Replicas and data-parallel copies. The size of each stays as configured."""
    learner, replica = config.learner, config.rollout.tensor_parallel
    copy = learner.ranks // learner.data_parallel
    in_stage = copy // learner.pipeline_parallel
    together = learner.expert_parallel // math.gcd(learner.expert_parallel, in_stage)
    splits = set()
    for share in LEARNER_SHARES:
        copies = max(1, round(gpus * share / copy / together)) * together
        if (replicas := (gpus - copies * copy) // replica) >= 1:
            splits.add((replicas, copies))
    if not splits:
        least = together * copy + replica
        raise ConfigError(f"One learner and one replica need {least} GPUs, and --gpus is {gpus}.")
    return sorted(splits, reverse=True)


def _fastest(outcomes: list[Outcome], rule: Overdue) -> Choice:
    ours = [outcome for outcome in outcomes if outcome.choice.overdue == rule]
    return max(ours, key=lambda outcome: outcome.tokens_per_s).choice


def _recommend(outcomes: list[Outcome]) -> Outcome:
    """Of those that keep the bound and every prompt, and are nearly the fastest, the safest."""
    whole = [outcome for outcome in outcomes if outcome.choice.overdue in ("wait", "split")]
    needed = GOOD_ENOUGH * max(outcome.tokens_per_s for outcome in whole)
    return min(
        (outcome for outcome in whole if outcome.tokens_per_s >= needed),
        key=lambda x: (x.choice.overdue != "wait", x.choice.max_lag, -x.tokens_per_s),
    )


_task: list[functools.partial[Outcome]] = []  # in a worker, so that the workload is sent once


def _remember(config: Config, costs: Costs, workload: list[GroupShape]) -> None:
    gc.disable()  # a third of the time otherwise; it runs between simulations instead
    _task.append(functools.partial(simulate, config, costs, workload))


def _simulate(choice: Choice) -> Outcome:
    gc.collect()
    return _task[0](choice)
