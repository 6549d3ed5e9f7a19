"""One run in simulated time, under the real scheduler's rules for seats, overdue and rounds."""

import heapq
import itertools
import sys
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

from asyncrl.algo.needs import needs_of
from asyncrl.commands.plan.costs import Costs, pipeline_factor
from asyncrl.commands.plan.engine import SimulatedEngine, SimulatedResponse
from asyncrl.commands.plan.outcome import Choice, Outcome, Tally
from asyncrl.commands.plan.workload import GroupShape
from asyncrl.config import Config
from asyncrl.config.schedule import round_up
from asyncrl.queue.scheduler import Limits, Scheduler
from asyncrl.queue.scheduler.lead import LeadTuner
from asyncrl.queue.scheduler.measured import SAMPLING_COUNTS, SamplingCosts
from asyncrl.queue.scheduler.rounds import RoundRule, pass_size
from asyncrl.queue.scheduler.what_if import GroupWork, ReplicaSetup

MEASURED_RESPONSES = 75_000
MOST_MEASURED_STEPS = 200


class LearnerWork(NamedTuple):
    """What one group, or one straggler, costs the learner."""

    seats: int
    tokens: int
    pairs: float
    seconds: float  # the time on one data-parallel copy
    longest_s: float  # the time of the longest response or pair, which two copies cannot share
    closing_s: float  # These two are the same for the passes that wait until the step is full.
    longest_closing_s: float


def simulate(
    config: Config,
    costs: Costs,
    workload: list[GroupShape],
    choice: Choice,
    steps: int | None = None,
) -> Outcome:
    """Measure `steps` steps of the steady state, once the queue has filled and drained."""
    batch, every = config.batch, choice.publish_every or config.staleness.publish_every
    wanted = min(
        MEASURED_RESPONSES // (batch.prompts * batch.samples_per_prompt), MOST_MEASURED_STEPS
    )
    steps = steps or max(wanted, choice.max_lag + 1, 4)
    simulation = Simulation(config, costs, workload, choice)
    simulation.run(round_up(choice.max_lag + 2, every))
    return simulation.run(round_up(steps, every))


def _tuner_that_knows(costs: Costs, prompts: int, rule: RoundRule) -> LeadTuner:
    """Return a tuner that has heard enough exact spans to know each cost but those of training."""
    tuner = LeadTuner(prompts, rule.full_tokens)
    for count, cost in 2 * list(zip(SAMPLING_COUNTS, SamplingCosts._fields, strict=True)):
        tuner.spans.add("sampling", {"seconds": getattr(costs, cost), count: 1})
    tuner.spans.add("loading", {"seconds": costs.load_s, "fetch_s": costs.fetch_s})
    tuner.spans.add("updating", {"seconds": costs.update_s})
    tuner.spans.add("publishing", {"seconds": costs.publish_s})
    return tuner


class Simulation:
    """A simulation moves replicas, queue and learner from one event to the next."""

    def __init__(
        self,
        config: Config,
        costs: Costs,
        workload: list[GroupShape],
        choice: Choice,
        last_step: int = sys.maxsize,
    ) -> None:
        self.config, self.costs, self.workload, self.choice = config, costs, workload, choice
        self.learner = config.learner.model_copy(update={"data_parallel": choice.data_parallel})
        self.needs = needs_of(config)
        self.round_rule = RoundRule.of(self.learner)
        limits = Limits(
            steps=last_step,
            prompts=config.batch.prompts,
            samples=config.sampled_per_prompt,
            max_lag=choice.max_lag,
            max_running=choice.max_running or config.rollout.max_running,
            overdue=choice.overdue,
            publish_every=choice.publish_every or config.staleness.publish_every,
        )
        self.tuner = _tuner_that_knows(costs, limits.prompts, self.round_rule)
        self.scheduler = Scheduler(self.tuner.apply(choice.lead, limits))
        self.engines = {str(number): SimulatedEngine(costs) for number in range(choice.replicas)}
        self.now, self.tally = 0.0, Tally()
        self.events: list[tuple[float, int, Callable[[Any], None], Any]] = []  # a heap
        self.numbers = itertools.count()
        self.awaited: dict[str, int] = {}  # by engine: the number of the one event that still holds
        self.responses: dict[int, dict[int, SimulatedResponse]] = defaultdict(
            dict
        )  # by group and index
        self.backlog: deque[LearnerWork] = deque()
        self.learner_is_busy = False
        self.seats_trained = 0
        self.closing_s = 0.0  # The open step's rounds so far will take this long when it closes.
        self.published = 0
        self._serve(0)

    def run(self, steps: int) -> Outcome:
        self.tally = Tally(self.now, rollout_busy_s=-self._rollout_busy_s())
        while self.tally.steps < steps:
            self.now, number, handle, subject = heapq.heappop(self.events)
            if handle != self._engine_event or self.awaited[subject] == number:
                handle(subject)
        self.tally.rollout_busy_s += self._rollout_busy_s()
        return self.tally.outcome(self.choice, self.now)

    def _at(self, time: float, handle: Callable[[Any], None], subject: Any = None) -> int:
        number = next(self.numbers)
        heapq.heappush(self.events, (time, number, handle, subject))
        return number

    # Sampling

    def _engine(self, name: str) -> SimulatedEngine:
        engine = self.engines[name]
        engine.advance(self.now)
        return engine

    def _await(self, name: str) -> None:
        time = self.engines[name].next_event()
        self.awaited[name] = -1 if time is None else self._at(time, self._engine_event, name)

    def _rollout_busy_s(self) -> float:
        return sum(self._engine(name).busy_s for name in self.engines)

    def _serve(self, version: int) -> None:
        if version != self.published:
            return  # the learner holds only its newest, so the fetch began again
        for name in self.engines:
            self._engine(name).load(version, self.config.weights.cache == "keep")
            self._await(name)
            self.scheduler.replica_serves(name, version)
        self._dispatch()

    def _dispatch(self) -> None:
        if not (leases := self.scheduler.dispatch()):
            return
        for name, its_leases in itertools.groupby(leases, lambda lease: lease.replica):
            engine = self._engine(name)
            for lease in its_leases:
                shape, admission = (
                    self._shape(lease.group),
                    self.scheduler.admission_of(lease.group),
                )
                response = SimulatedResponse(
                    lease, admission.deadline, shape.prompt, shape.length_of(lease.index)
                )
                self.responses[lease.group][lease.index] = response
                engine.submit(response)
            self._await(name)

    def _shape(self, group: int) -> GroupShape:
        return self.workload[group % len(self.workload)]

    def _engine_event(self, name: str) -> None:
        finished = self._engine(name).take_finished()
        self._await(name)
        if self.costs.score_s:
            self._at(self.now + self.costs.score_s, self._scored, finished)
        else:
            self._scored(finished)

    def _scored(self, responses: list[SimulatedResponse]) -> None:
        scheduler, may_matter = self.scheduler, False
        for response in responses:
            lease = response.lease
            if lease.id in scheduler.leases:
                if lease.group in scheduler.state.stragglers:
                    scheduler.make_straggler_ready(lease.group, lease.index)
                if scheduler.trajectory_done(lease.id):
                    scheduler.make_ready(lease.group)
                    self._tell_tuner(lease.group, has_seat=True)
                    may_matter = True
                elif self.choice.overdue == "split" and response.deadline <= scheduler.state.step:
                    may_matter = True
        backlog = len(self.backlog)
        if may_matter:
            self._hand_out()
        self._dispatch()
        if len(self.backlog) > backlog or not scheduler.leases:
            self._start_round()

    # The queue

    def _hand_out(self) -> None:
        decided = self.scheduler.hand_out(self._on_split)
        self.tally.overdue.update(decided.overdue)
        for lease in decided.void_leases:
            self._engine(lease.replica).cancel(self.responses[lease.group][lease.index])
            self._await(lease.replica)
        for group in decided.dropped:
            self._tell_tuner(group, has_seat=False)
            self.tally.groups_dropped += 1
            self.tally.dropped_lengths += self._shape(group).lengths
            self.tally.tokens_wasted += sum(x.done for x in self.responses.pop(group, {}).values())
        for group, index in decided.stragglers:
            self._train_on(group, [index], seats=0)
        for group in decided.seated:
            late = self.scheduler.admission_of(group).unfinished
            self._train_on(group, [x for x in self.responses[group] if x not in late], seats=1)

    def _on_split(self, group: int, stragglers: list[int]) -> bool:
        self._tell_tuner(group, has_seat=True)
        return True

    def _tell_tuner(self, group: int, has_seat: bool) -> None:
        if self.choice.lead == "auto":
            lengths = [round(response.done) for response in self.responses[group].values()]
            work = GroupWork.of(self._shape(group).prompt, lengths, self.costs.score_s, has_seat)
            self.tuner.group_ended(group, work)

    def _train_on(self, group: int, indices: list[int], seats: int) -> None:
        tally, costs, shape = self.tally, self.costs, self._shape(group)
        newest = self.scheduler.state.step - 1
        self.responses[group].pop(len(shape.lengths), None)  # ReMax's baseline is not trained on.
        indices = [index for index in indices if index < len(shape.lengths)]
        for index in indices:
            for version, count in self.responses[group].pop(index).tokens:
                if seats == 0 and newest - version > self.choice.max_lag:
                    tally.tokens_wasted += count
                else:
                    tally.tokens_by_lag[newest - version] += count
        if not self.responses[group]:
            del self.responses[group]
        lengths = [shape.lengths[index] for index in indices]
        tally.groups += seats
        tally.lengths += lengths
        count = shape.passed(self.needs.trains_on_pairs)
        passed = [shape.lengths[index] for index in indices if index < count]
        longest = sorted(passed)[-2 if self.needs.trains_on_pairs else -1 :]
        sizes = [pass_size(shape.prompt, x, self.needs.shares_prefixes) for x in (passed, longest)]
        seconds = [costs.train_token_s * n + costs.train_pair_s * pairs for n, pairs in sizes]
        seconds += [costs.closing_token_s * n + costs.closing_pair_s * pairs for n, pairs in sizes]
        self.backlog.append(LearnerWork(seats, *sizes[0], *seconds))

    # The learner

    def _start_round(self) -> None:
        is_sampling = self.choice.colocated and self.scheduler.leases
        if self.learner_is_busy or not self.backlog or is_sampling:
            return
        waiting = (entry.tokens for entry in self.backlog)
        count = self.round_rule.groups_in_next_round(waiting, not self.scheduler.free_seats)
        if not count:
            return
        work = [self.backlog.popleft() for _ in range(count)]
        self.seats_trained += sum(entry.seats for entry in work)
        tokens = sum(entry.tokens for entry in work)
        copies = self.choice.data_parallel
        seconds = max(sum(x.seconds for x in work) / copies, max(x.longest_s for x in work))
        later_s = sum(x.closing_s for x in work) / copies
        later_s = max(later_s, max(x.longest_closing_s for x in work))
        factor = pipeline_factor(self.learner, copies, tokens)
        seconds *= factor
        self.closing_s += later_s * factor
        seconds += self.costs.train_round_s if tokens else 0.0
        pairs = sum(entry.pairs for entry in work)
        self.tuner.spans.add("training", {"seconds": seconds, "tokens": tokens, "pairs": pairs})
        if self.seats_trained == self.config.batch.prompts:
            update_s, self.closing_s = self.costs.update_s + self.closing_s, 0.0
            self.tuner.spans.add("updating", {"seconds": update_s})
            self._keep_learner_busy(seconds + update_s, self._close_step)
        else:
            self._keep_learner_busy(seconds, self._free_learner)

    def _keep_learner_busy(self, seconds: float, then: Callable[[Any], None]) -> None:
        self.learner_is_busy = True
        self.tally.learner_busy_s += seconds
        self._at(self.now + seconds, then)

    def _free_learner(self, _: None) -> None:
        self.learner_is_busy = False
        self._start_round()

    def _close_step(self, _: None) -> None:
        version, self.seats_trained = self.scheduler.state.step, 0
        self.scheduler.commit_step()
        limits = self.scheduler.limits
        self.tally.steps += 1
        self.tally.leads += limits.lead_in_force
        fleet = ReplicaSetup(self.choice.replicas, self.config.weights.cache == "keep")
        self.tuner.step_ended(self.choice.lead, limits, fleet)
        self.scheduler.limits = self.tuner.apply(self.choice.lead, limits)
        # The opening is queued as an event, so that it counts for the next step.
        self._at(self.now, self._open_step, version)

    def _open_step(self, version: int) -> None:
        self._hand_out()
        self._dispatch()
        if version % self.scheduler.limits.publish_every:
            self._free_learner(None)
        else:
            self._keep_learner_busy(self.costs.publish_s, self._publish)

    def _publish(self, _: None) -> None:
        self.published = self.scheduler.state.step - 1
        fetch_s = 0.0 if self.choice.colocated else self.costs.fetch_s
        self._at(self.now + fetch_s, self._serve, self.published)
        self._free_learner(None)
