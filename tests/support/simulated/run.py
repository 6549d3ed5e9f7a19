"""The real queue core and its real files, with a seeded order of events and of faults."""

import random
from collections import Counter
from dataclasses import dataclass

from asyncrl import load_config
from asyncrl.config import dump_config
from asyncrl.config.live import LiveSettings
from asyncrl.queue.core import QueueCore
from asyncrl.queue.flaws import Flaw
from asyncrl.queue.order import MixedOrder
from asyncrl.queue.output import StepClosed
from asyncrl.queue.resume import read_state, rewind
from asyncrl.queue.workload import DrawnPrompt
from asyncrl.queue.writer import RecordWriter
from asyncrl.records import checkpoints
from asyncrl.records.folder import RunFolder
from asyncrl.trajectory import Ints, Prompt
from asyncrl.wire import messages as m
from asyncrl.wire.codec import pack, unpack
from asyncrl.wire.status import Phase, role_name
from tests.support.simulated.learner import SimulatedLearner
from tests.support.simulated.replica import SimulatedReplica

ROWS = 50
EVAL_ROWS = 3
MOST_TICKS = 20_000
DRIVER, LEARNER = b"driver", b"learner"
DEFAULTS = [
    "batch={prompts: 2, samples_per_prompt: 4}",
    "rollout.max_new_tokens=8",
    "eval.every_steps=0",
    "staleness={max_lag: 1}",
    "data.eval=[{path: held-out}]",
]


@dataclass(frozen=True)
class Odds:
    """The chance of each mishap, for each response, group or step that it can befall."""

    slow_response: float = 0.0
    resend: float = 0.0
    bad_reward: float = 0.0
    bad_prompt: float = 0.0
    skipped_step: float = 0.0
    slow_disk: float = 0.0


NO_MISHAPS = Odds()


def decode(tokens):
    return " ".join(map(str, tokens))


def over_the_wire(message):
    """Sender and receiver must not share a trajectory."""
    return unpack(pack(message), m.Message)


class SimulatedRun:
    """It stands in for the driver, and is the queue's `Workload` too."""

    def __init__(self, root, settings, seed=0, odds=NO_MISHAPS):
        self.chance, self.odds, self.folder = random.Random(seed), odds, RunFolder(root)
        self.config = load_config(None, [*DEFAULTS, *settings]).freeze()
        for path in (self.folder.live, self.folder.samples, self.folder.checkpoints):
            path.mkdir(parents=True)
        self.folder.config.write_text(dump_config(self.config))
        self.seen = Counter()  # so that a test can check that its mishaps happened
        self.notes = []
        self.now, self.attempt, self.given_up = 0.0, 0, []
        self.start()

    # What a test may replace

    def score(self, task):
        """Return a reward and an error, or None while the reward is still running."""
        if task.group is not None and self.chance.random() < self.odds.bad_reward:
            return self.chance.choice([(None, "no judge"), (float("nan"), None)])
        return self.chance.random(), None

    def is_skipped(self, step):
        return self.chance.random() < self.odds.skipped_step

    def step_messages(self):
        """Return what else the learner sends before it closes a step."""
        return []

    def step_metrics(self, mean_lag):
        return {}

    # The workload

    def new_order(self):
        return MixedOrder({}, 0, True)

    def draw(self, group):
        assert group == self.drawn, "a prompt was drawn twice, or passed over"
        self.drawn += 1
        prompt = Prompt("made-up", group % ROWS, Ints([group % ROWS]), "{}")
        is_bad = self.chance.random() < self.odds.bad_prompt
        return DrawnPrompt(group // ROWS, prompt, Flaw("prompt_too_long", "") if is_bad else None)

    def sampling_for(self, group, index):
        return m.Sampling(self.config.rollout.max_new_tokens, 1.0)

    def reward_for(self, group, index, scored):
        return scored

    # What can happen to a run

    def start(self):
        """Start all roles from the last checkpoint. Whatever ran before is gone without a word."""
        step = checkpoints.latest_step(self.folder)
        state = read_state(self.folder, step)
        rewind(self.folder, state, has_checkpoint=step is not None)
        self.drawn, self.order = state.scheduler.admitted, self.new_order()
        held_out = [Prompt("held-out", row, Ints([row]), "{}") for row in range(EVAL_ROWS)]
        eval_sets = [held_out] * len(self.config.data.eval_sets(self.config.eval))
        evaluated = set(checkpoints.scores_by_version(self.folder))
        self.core = QueueCore(self.config, state, self, eval_sets, evaluated, decode)
        self.writer = RecordWriter(self.folder, self.config, decode)
        self.unwritten = []
        self.learner = SimulatedLearner(self, step)
        self.peers = {LEARNER: self.learner}
        self.from_driver, self.last_words = [], []

    def stop(self):
        self.from_driver.append(m.Halt())

    def change(self, *overrides):
        self.config = load_config(self.config.model_dump(), overrides).freeze()
        self.from_driver.append(m.Retune(LiveSettings.of(self.config)))

    def kill_a_replica(self):
        """Some of its messages are lost, and some arrive after it was evicted."""
        if peers := list(self.replicas()):
            peer = self.chance.choice(peers)
            dead = self.peers.pop(peer)
            self.from_driver.append(m.Evict(dead.name, dead.attempt))
            late = dead.outbox[: self.chance.randint(0, len(dead.outbox))]
            self.last_words += [(peer, message) for message in late]

    def give_up_replica(self, number):
        self.given_up.append(number)
        for peer, replica in self.replicas().items():
            if replica.name == role_name("rollout", number):
                self.from_driver.append(m.Evict(replica.name, self.peers.pop(peer).attempt))
        self.from_driver.append(m.Retune(LiveSettings.of(self.config), self.given_up))

    def replicas(self):
        return {peer: role for peer, role in self.peers.items() if peer != LEARNER}

    # Time

    def run_until(self, condition=lambda: False):
        """Return the phase, once the condition holds or the queue has ended."""
        for _ in range(MOST_TICKS):
            if self.core.phase.is_final or condition():
                return self.core.phase
            self.tick()
        raise AssertionError(f"The run stalled, with the queue {self.core.waiting_for()}.")

    def finish(self):
        assert self.run_until() is Phase.FINISHED, self.core.failure
        return self

    @property
    def step(self):
        return self.core.status("").step

    def tick(self):
        self.now += self.chance.expovariate(10)
        self._match_replicas()
        received = [(DRIVER, message) for message in self.from_driver] + self.last_words
        self.from_driver, self.last_words = [], []
        for peer, role in self.chance.sample(list(self.peers.items()), len(self.peers)):
            role.act()
            if self.chance.random() < 0.8:  # or its messages are still on their way
                received += [(peer, message) for message in role.outbox]
                role.outbox = []
        received = [(peer, over_the_wire(message)) for peer, message in received]
        unwritten_steps = sum(isinstance(record, StepClosed) for record in self.unwritten)
        output = self.core.advance(received, self.now, unwritten_steps)
        for peer, message in output.messages:
            if peer in self.peers:
                self.peers[peer].hear(over_the_wire(message))
        self.notes += [report.row["text"] for report in output.reports if report.kind == "note"]
        self.unwritten += output.records
        if self.core.phase.is_final or self.chance.random() >= self.odds.slow_disk:
            while self.unwritten:
                self.writer.write(self.unwritten.pop(0))
        self._check_counts()

    def _match_replicas(self):
        evicted = self.core.status("").evicted
        for peer, replica in self.replicas().items():
            if evicted.get(replica.name, -1) >= replica.attempt:
                self.seen["replicas drained"] += 1
                del self.peers[peer]
        running = {replica.name for replica in self.replicas().values()}
        for number in range(self.config.rollout.replicas):
            if (
                name := role_name("rollout", number)
            ) not in running and number not in self.given_up:
                self.attempt += 1
                self.peers[b"%d" % self.attempt] = SimulatedReplica(name, self.attempt, self)

    def _check_counts(self):
        counts = self.core.status("").groups
        assert counts["admitted"] == self.drawn == sum(counts.values()) - counts["admitted"]
        assert min(counts.values()) >= 0
        assert not self.core.refused or self.core.phase.is_final
