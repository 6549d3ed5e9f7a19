"""These filters and samplers behave well, or misbehave while an environment variable says so."""

import os
import threading


def keep_even_rows(rewards, scores, row):
    assert len(rewards) == len(scores) == 4
    return int(row["id"][1:]) % 2 == 0


def keep_nothing(rewards, scores, row):
    return False


def keep_raises(rewards, scores, row):
    return row["id"] != "c5" or row["level"] > 1


def keep_forgets_to_answer(rewards, scores, row):
    pass


def keep_takes_too_little(rewards):
    return True


async def keep_is_async(rewards, scores, row):
    return True


class InTurn:
    """This sampler takes all rows in turn, and remembers what it was told."""

    def __init__(self, sources, seed):
        self.rows = [(name, row) for name, rows in sources.items() for row in rows]
        self.chosen, self.told = 0, []

    def fault_in(self, method):
        """A fault strikes after the method has changed the state, and from the tenth row on."""
        where, _, fault = os.environ.get("SAMPLER_FAULT", "").partition(" ")
        if where != method or self.chosen < 10:
            return None
        if fault == "raises":
            raise LookupError("on purpose")
        if fault == "blocks":
            threading.Event().wait()
        return {"skipped": ("a", 2), "unnamed": ("z", 0), "bare": 3, "keys": {1: 2}}[fault]

    def choose(self):
        self.chosen += 1
        return self.fault_in("choose") or self.rows[(self.chosen - 1) % len(self.rows)]

    def observe(self, source, row, rewards, fate):
        self.told.append([source, row, rewards, fate])
        self.fault_in("observe")

    def state_dict(self):
        return self.fault_in("state_dict") or {"chosen": self.chosen, "told": self.told}

    def load_state_dict(self, state):
        self.chosen, self.told = state["chosen"], state["told"]


class Forgetful(InTurn):
    def load_state_dict(self, state):
        pass


class Stubborn(InTurn):
    def choose(self):
        return self.rows[0]


class HoldsASet(InTurn):
    def state_dict(self):
        return {"seen": set()}


class NeedsRewards(InTurn):
    def observe(self, source, row, rewards, fate):
        self.mean = sum(rewards) / len(rewards)


class TakesNoSeed(InTurn):
    def __init__(self, sources):
        pass


class OnlyChooses:
    def choose(self):
        pass
