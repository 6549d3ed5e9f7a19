"""The rollouter takes tasks, sends back chunks and scores, and loads new weights in between."""

import functools
import itertools
import json
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from tokenizers import Tokenizer

from asyncrl.algo.needs import needs_of
from asyncrl.algo.streams import FromEngine, FromResponse, Stream
from asyncrl.records.metrics.spans import RECORDED_REPLICAS, SamplingWatch
from asyncrl.role import Role
from asyncrl.rollout.engines.interface import Engine, Output, Request
from asyncrl.rollout.outbox import Outbox
from asyncrl.rollout.placed_rewards import RewardPlacer
from asyncrl.rollout.responses import ResponseDecoder
from asyncrl.rollout.running_task import RunningTask, tokens_to_prefill
from asyncrl.rollout.teacher.gate import TeacherGate
from asyncrl.tasks.envs.episode import Budget
from asyncrl.tasks.envs.episodes import Ended, Episodes, LoopBlocked, TurnWanted
from asyncrl.tasks.rewards.response import Score
from asyncrl.tasks.rewards.scorers import GroupScorer, Scorer
from asyncrl.tasks.workers.process import CallResult
from asyncrl.trajectory import Prompt
from asyncrl.weights.collective_receiver import CollectiveReceiver
from asyncrl.weights.receiver import WeightReceiver
from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Connection


@dataclass(frozen=True)
class SourceRunners:
    """These play and score the responses to one source's prompts. Sources may share them."""

    rewards: Scorer
    episodes: Episodes | None = None
    group_rewards: GroupScorer | None = None


class Rollouter:
    """A rollouter drives one replica's engine, episodes and rewards from a single loop."""

    def __init__(
        self,
        role: Role,
        engine: Engine,
        weights: WeightReceiver | CollectiveReceiver,
        runners: Sequence[SourceRunners],  # by `Prompt.source_number`
    ) -> None:
        self.config, self.model, self.heartbeat = role.config, role.spec.model, role.heartbeat
        self.engine, self.weights, self.runners = engine, weights, runners
        self.all_episodes = list(dict.fromkeys(x.episodes for x in runners if x.episodes))
        tokenizer = Tokenizer.from_file(str(role.folder.model_files / "tokenizer.json"))
        self.decoder = ResponseDecoder(tokenizer, self.model.stop_tokens)
        self.streams = needs_of(self.config).streams
        self.version = -1
        self.request_ids = itertools.count()
        self.sampling: dict[int, RunningTask] = {}  # by request
        self.playing: dict[int, RunningTask] = {}  # episodes, by lease
        self.patient_until = 0.0  # Until then, waiting for episodes is no stall.
        self.scoring: list[tuple[RunningTask, Future[CallResult]]] = []
        self.scoring_groups: dict[int, tuple[float, Future[CallResult], m.ScoreGroup]] = {}
        self.queue = Connection(role.spec.queue, role.key)
        self.outbox = Outbox(self.queue)
        self.gate = TeacherGate(role, self.outbox)
        self.placer = RewardPlacer(self.config, self.outbox)
        self.outbox.send(
            m.ReplicaHello(role.spec.name, role.spec.attempt, role.spec.ip, weights.relay)
        )
        is_recorded = role.spec.index < RECORDED_REPLICAS
        self.watch = SamplingWatch(self.outbox.send if is_recorded else lambda _: None)
        self.uncached: list[RunningTask] = []  # the tasks that the engine has yet to prefill

    def serve(self) -> None:
        """Work until the driver ends the process."""
        self.heartbeat.announce_ready()
        while True:
            self.work_once()

    def work_once(self) -> None:
        """Attend once to the queue, the episodes, the weights, the engine and the rewards."""
        self._read_queue()
        for episodes in self.all_episodes:
            self._serve_episodes(episodes)
        self._swap_weights()
        self.heartbeat.doing = self._activity()
        self.heartbeat.has_work = bool(self.sampling or self.playing or self._is_scoring())
        self._poll_engine()
        self._send_scores()
        self._send_group_scores()
        self.gate.send_answered()
        self.outbox.flush()

    def _poll_engine(self) -> None:
        batch_size, uncached, self.uncached = len(self.sampling), self.uncached, []
        self.watch.before_poll(batch_size, tokens_to_prefill(uncached))
        for output in self.engine.poll():
            if running := self.sampling.get(output.id):  # a cancelled request is no longer listed
                context = len(running.task.prompt.tokens) + len(running.trajectory.tokens)
                self.watch.count_tokens(len(output.tokens), context, batch_size)
                self._add_output(output)

    def _read_queue(self) -> None:
        expects_more = self._is_scoring() or self.playing or self.weights.is_fetching
        wait_s = 0 if self.sampling else 0.002 if expects_more else 0.1
        for message in self.queue.receive(wait_s):
            if isinstance(message, m.Serve):
                self.weights.want(message)
            elif isinstance(message, m.Evict):
                raise ConnectionError("Its connection to the queue broke.")
            elif isinstance(message, m.Cancel):
                self._cancel(message.lease)
            elif isinstance(message, m.Sample):
                self.start_tasks(message)
            elif isinstance(message, m.ScoreGroup):
                self._score_group(message)

    def start_tasks(self, message: m.Sample) -> None:
        """The tasks share one parsed row, since all of them may wait for the reward at once."""
        read_row = functools.cache(functools.partial(json.loads, message.prompt.reference))
        for task in message.tasks:
            self._start(RunningTask(task, self.outbox, len(task.so_far.tokens), read_row))

    def _swap_weights(self) -> None:
        if staged := self.weights.poll():
            self.heartbeat.doing = f"waiting for its engine to load version {staged.version}"
            self.heartbeat.has_work = True
            self.watch.close()
            began = time.monotonic()
            # If this fails halfway, the process ends: nothing is sampled from a mix of versions.
            self.engine.load(staged.weights, staged.version)
            self.version, pause_s = staged.version, time.monotonic() - began
            if self.config.weights.cache == "recompute":
                self.uncached = list(self.sampling.values())
            self.outbox.send(m.Serving(self.version, pause_s))
            self.outbox.send(m.Span("loading", pause_s, {"fetch_s": staged.fetch_s}))
            self.heartbeat.advance()

    def _start(self, running: RunningTask) -> None:
        """Take up a trajectory, whether it is new, another replica's, or from before a restart."""
        task = running.task
        limit, finish = task.sampling.max_new_tokens, task.so_far.finish
        episodes = self._runners_of(task.prompt).episodes
        if episodes is not None and finish in (None, "error"):
            # An episode starts over, whatever tokens it has: its environment's state is gone.
            budget = Budget(self.model.prompt_limit, limit, self.model.architecture.vocab_size)
            self.playing[task.lease] = running
            self._allow_time_for(episodes)
            episodes.start(task.lease, task.prompt, budget)
        elif finish is None and running.sent < limit:
            self._sample(running, limit - running.sent)
        else:
            self._finish(running, finish or "length")

    def _runners_of(self, prompt: Prompt) -> SourceRunners:
        return self.runners[prompt.source_number]

    def _allow_time_for(self, episodes: Episodes) -> None:
        self.patient_until = max(self.patient_until, time.monotonic() + episodes.timeout_s)

    def _sample(self, running: RunningTask, max_tokens: int) -> None:
        number, sampling = next(self.request_ids), running.task.sampling
        request = Request(number, running.context, max_tokens, sampling.temperature, sampling.top_p)
        request.wanted_streams = {
            stream.name: running.bytes_from_engine(stream.name)
            for stream in self._engine_streams_of(running.task)
        }
        request.report_every = running.report_interval(self.config.rollout.chunk_tokens)
        request.deadline, request.may_stop = running.task.deadline, sampling.may_stop
        request.seed, request.images = running.seed, running.task.prompt.images
        running.outside.count_requests(+1)
        self.engine.submit(request)
        self.sampling[number] = running
        self.uncached.append(running)

    def _cancel(self, lease: int) -> None:
        self._stop_sampling(lease)
        self.gate.cancel(lease)
        if self.playing.pop(lease, None):
            for episodes in self.all_episodes:
                episodes.cancel(lease)
        for running, future in self.scoring:
            if running.task.lease == lease:
                future.cancel()
        self.scoring = [entry for entry in self.scoring if entry[0].task.lease != lease]
        if lease in self.scoring_groups:
            self.scoring_groups.pop(lease)[1].cancel()

    def _stop_sampling(self, lease: int) -> None:
        for number in [number for number, x in self.sampling.items() if x.task.lease == lease]:
            self.engine.cancel(number)
            self.sampling.pop(number).outside.count_requests(-1)

    def _serve_episodes(self, episodes: Episodes) -> None:
        try:
            events = episodes.events()
        except LoopBlocked as blocked:
            self._fail_the_blocker(blocked)
            raise
        for event in events:
            self._allow_time_for(episodes)
            if event.episode not in self.playing:
                continue  # the episode asked for this turn just as it ended
            if isinstance(event, TurnWanted):
                self._sample(self.playing[event.episode].begin_turn(event), event.order.max_tokens)
            else:
                self._end_episode(self.playing.pop(event.episode), event)
        # One turn may make many calls, which run one after the other with a deadline each.
        self.patient_until = max(self.patient_until, episodes.tool_answered_at + episodes.timeout_s)
        if self.playing and time.monotonic() < self.patient_until:
            self.heartbeat.advance()  # a slow tool is no stall: it has its own deadline

    def _fail_the_blocker(self, blocked: LoopBlocked) -> None:
        """Have the blocking episode's group set aside, or it would block each replica in turn."""
        if blocked.episode is None or (blocker := self.playing.get(blocked.episode)) is None:
            return
        for lease, running in self.playing.items():
            task = running.task  # an evaluation's tasks all have the group None
            if task.group == blocker.task.group and task.prompt == blocker.task.prompt:
                self._end_episode(running, Ended(lease, "error", error=str(blocked)))

    def _end_episode(self, running: RunningTask, ended: Ended) -> None:
        self._stop_sampling(running.task.lease)
        running.record_end(ended, self.placer.is_wanted_for(running.task.prompt))
        self._finish(running, ended.finish, ended.error)

    def _add_output(self, output: Output) -> None:
        self.heartbeat.advance()
        running = self.sampling[output.id]
        if running.is_past_stop_string:
            output = replace(output, tokens=[], logprobs=[], finish=output.finish and "stop")
        elif cut := running.cut_at_stop_string(output, self.decoder.tokenizer):
            output = self._end_at_stop_string(running, output, cut)
        running.add(output, self.config.rollout.chunk_tokens)
        if output.finish is None:
            return
        del self.sampling[output.id]
        running.outside.count_requests(-1)
        if running.turn is None:
            self._finish(running, output.finish)
        else:
            if running.is_past_stop_string:
                self._drop_surplus_values(running)
            running.send(self.version)
            tokens = running.trajectory.tokens[running.turn_start :].tolist()
            if episodes := self._runners_of(running.task.prompt).episodes:
                self._allow_time_for(episodes)
            running.turn.answer.set_result((tokens, output.finish))

    def _end_at_stop_string(self, running: RunningTask, whole: Output, cut: Output) -> Output:
        """End a request early. An engine reports its streams last, so the turn waits for those."""
        running.is_past_stop_string = True
        if whole.finish is None and self._engine_streams_of(running.task):
            self.engine.wind_up(whole.id)
            return replace(cut, finish=None)
        self.engine.cancel(whole.id)
        return cut

    def _drop_surplus_values(self, running: RunningTask) -> None:
        """Drop what the engine reported of tokens that it sampled after a stop string."""
        running.is_past_stop_string = False
        for stream in self._engine_streams_of(running.task):
            size = (len(running.context) - 1) * stream.bytes_per_token(self.model.architecture)
            del running.engine_streams.get(stream.name, bytearray())[size:]

    def _finish(self, running: RunningTask, reason: str, error: str | None = None) -> None:
        task, trajectory = running.task, running.trajectory
        had_finished, trajectory.finish = trajectory.finish is not None, reason
        # The last chunk goes last, so that the queue has everything if it has the response's end.
        for sequence in [*running.further, running]:
            sequence.adopt_engine_streams()
            if error is None:
                self._compute_streams(sequence, had_finished)
            sequence.send_streams()
            sequence.send(self.version)
        runners, outside_s = self._runners_of(task.prompt), running.outside.seconds
        if error is None:
            self.gate.ask(task)
        if error is not None or runners.group_rewards is not None:
            scored = m.Scored(task.lease, running.sent, None, error, outside_s=outside_s)
            self.gate.send(running, scored)
            return
        limit = task.sampling.max_new_tokens
        response = self.decoder.response_of(trajectory, task.prompt, running.read_row(), limit)
        self.scoring.append((running, runners.rewards.submit(response, task.group)))

    def _score_group(self, message: m.ScoreGroup) -> None:
        group_rewards = self._runners_of(message.prompt).group_rewards
        assert group_rewards is not None
        row, limit = json.loads(message.prompt.reference), message.max_new_tokens
        responses = [
            self.decoder.response_of(each, message.prompt, row, limit) for each in message.responses
        ]
        future = group_rewards.submit(responses)
        self.scoring_groups[message.lease] = time.monotonic(), future, message

    def _streams_of(self, task: m.Task) -> tuple[Stream, ...]:
        """An evaluation's responses reach no loss, so they get no streams."""
        return () if task.group is None else self.streams

    def _engine_streams_of(self, task: m.Task) -> list[Stream]:
        return [each for each in self._streams_of(task) if isinstance(each.source, FromEngine)]

    def _compute_streams(self, running: RunningTask, had_finished: bool) -> None:
        """Call the streams' functions. Values from before count only if the response had ended."""
        prompt, trajectory, model = running.task.prompt, running.trajectory, self.model.architecture
        for stream in self._streams_of(running.task):
            if not isinstance(stream.source, FromResponse):
                continue
            tokens = len(running.context if stream.covers_prompt else trajectory.tokens)
            if not had_finished or len(stream.decode(trajectory, model)) != tokens:
                values = stream.source.compute(self.config, prompt, trajectory)
                running.set_stream(stream.name, stream.encode(values, tokens, model))

    def _send_scores(self) -> None:
        pending, self.scoring = self.scoring, []
        for running, future in pending:
            if future.done():
                self.watch.count_score(time.monotonic() - running.sent_at)
                outcome = future.result()
                score = outcome.value or Score(None)
                self.placer.send(running.task, score)
                result = (
                    score.reward,
                    outcome.error,
                    score.parts,
                    outcome.retries,
                    running.outside.seconds,
                )
                self.gate.send(running, m.Scored(running.task.lease, running.sent, *result))
            else:
                self.scoring.append((running, future))
        if pending:
            self.heartbeat.advance()  # a slow reward is no stall: it has its own deadline

    def _send_group_scores(self) -> None:
        for lease, (began, future, group) in list(self.scoring_groups.items()):
            self.heartbeat.advance()
            if future.done():
                del self.scoring_groups[lease]
                outcome, seconds = future.result(), time.monotonic() - began
                self.watch.count_score(seconds)
                scores = [(score.reward, score.parts) for score in outcome.value or []]
                failed_to_beat = [score.failed_to_beat for score in outcome.value or []]
                result = (scores, outcome.error, outcome.retries, seconds, failed_to_beat)
                self.placer.send_group(group, outcome.value)
                self.outbox.send(m.GroupScored(lease, *result))

    def _is_scoring(self) -> bool:
        return bool(self.scoring or self.scoring_groups or self.gate.held)

    def _activity(self) -> str:
        if self.sampling:
            return f"waiting for its engine to sample {len(self.sampling)} responses"
        if self.playing:
            return f"waiting for the environment of {len(self.playing)} episodes"
        if self.scoring:
            return f"waiting for the reward of {len(self.scoring)} responses"
        if self.scoring_groups:
            return f"waiting for the reward of {len(self.scoring_groups)} groups"
        if self.gate.held:
            return f"waiting for the teacher to score {len(self.gate.held)} responses"
        if self.weights.is_fetching:
            return "waiting for the learner to send weights"
        return "waiting for the queue to send work or a new version"
