"""This sampler prefers the rows that the model solves about half of the time.

asyncrl train data.sampler=examples/middling_sampler.py:Middling
"""

import numpy as np

CANDIDATES = 16  # Each choice is among so many random rows, so that large data costs no more time.
FLOOR = 0.02  # A row that is always or never solved keeps this chance, in case that changes.


class Middling:
    def __init__(self, sources, seed):
        self.rows = [(name, number) for name, rows in sources.items() for number in rows]
        self.random = np.random.default_rng(seed)
        self.success = {}  # This holds a running mean of each row's reward, from 0 to 1.

    def choose(self):
        candidates = [self.rows[n] for n in self.random.integers(len(self.rows), size=CANDIDATES)]
        success = np.array([self.success.get(row, 0.5) for row in candidates])
        chances = success * (1 - success) + FLOOR
        return candidates[self.random.choice(CANDIDATES, p=chances / chances.sum())]

    def observe(self, source, row, rewards, fate):
        if rewards:
            now = float(np.clip(np.mean(rewards), 0, 1))
            self.success[source, row] = (self.success.get((source, row), now) + now) / 2

    def state_dict(self):
        success = [[source, row, mean] for (source, row), mean in self.success.items()]
        return {"random": self.random.bit_generator.state, "success": success}

    def load_state_dict(self, state):
        self.random.bit_generator.state = state["random"]
        self.success = {(source, row): mean for source, row, mean in state["success"]}
