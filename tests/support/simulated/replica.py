"""A replica that samples made-up tokens, each of which says where it belongs."""

from asyncrl.trajectory import Floats, Ints
from asyncrl.wire import messages as m

LONGEST_CHUNK = 3


def token_at(row, position):
    return 1000 * row + position


def logprob_at(version):
    return -1.0 - version


class SimulatedReplica:
    def __init__(self, name, attempt, run):
        self.name, self.attempt, self.run, self.chance = name, attempt, run, run.chance
        self.outbox = [m.ReplicaHello(name, attempt)]
        self.version = self.wanted = None
        self.tasks = {}  # by lease
        self.groups = {}  # that are to be scored as a whole, by lease
        self.outside_s = 0.0
        self.slow = set()  # leases

    def hear(self, message):
        match message:
            case m.Serve():
                self.wanted = message.version
            case m.Cancel():
                self.tasks.pop(message.lease, None)
                self.groups.pop(message.lease, None)
            case m.ScoreGroup():
                self.groups[message.lease] = message
            case m.Sample():
                for task in message.tasks:
                    assert task.lease not in self.tasks, "leased twice"
                    self.tasks[task.lease] = task
                    if self.chance.random() < self.run.odds.slow_response:
                        self.slow.add(task.lease)
                assert len(self.tasks) <= self.run.config.rollout.max_running

    def act(self):
        can_fetch = self.wanted != self.version and self.run.learner.holds(self.wanted)
        if can_fetch and self.chance.random() < 0.4:
            self.version = self.wanted
            self.outbox.append(m.Serving(self.version))
        chunks, scores = [], []
        for task in list(self.tasks.values()):
            if self.chance.random() > (0.03 if task.lease in self.slow else 0.7):
                continue
            if task.so_far.finish is None:
                chunks.append(self._sample(task))
            elif (result := self.run.score(task)) is not None:  # or the reward still runs
                length = len(task.so_far.tokens)
                if self.run.config.reward.scores_groups:
                    result = None, result[1]
                scores.append(m.Scored(task.lease, length, *result, outside_s=self.outside_s))
                del self.tasks[task.lease]
        for lease in [lease for lease in self.groups if self.chance.random() < 0.5]:
            lengths = [len(each.tokens) for each in self.groups.pop(lease).responses]
            scores.append(m.GroupScored(lease, [(n / sum(lengths), {}) for n in lengths], None))
        if chunks:
            resent = [x for x in chunks if x.lease in self.tasks and self._is_resent(x)]
            self.outbox.append(m.Chunks(chunks + resent))
        self.outbox += scores

    def _is_resent(self, chunk):
        is_training = self.tasks[chunk.lease].group is not None
        return is_training and self.chance.random() < self.run.odds.resend

    def _sample(self, task):
        start = len(task.so_far.tokens)
        end = min(start + self.chance.randint(1, LONGEST_CHUNK), task.sampling.max_new_tokens)
        tokens = Ints(token_at(task.prompt.row, position) for position in range(start, end))
        logprobs = Floats([logprob_at(self.version)] * len(tokens))
        finish = "stop" if self.chance.random() < 0.4 else None
        finish = "length" if end == task.sampling.max_new_tokens else finish
        chunk = m.Chunk(
            task.lease, start, self.version, tokens.tobytes(), logprobs.tobytes(), finish
        )
        chunk.add_to(task.so_far)
        return chunk
