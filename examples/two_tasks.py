"""Two reasoning-gym tasks in one run: sums with a reward, and spelling with a second try.

pip install reasoning-gym
python examples/two_tasks.py
asyncrl train examples/two_tasks.yaml
"""

import json
import re
from pathlib import Path

import reasoning_gym

SEEDS = {"train": range(2000), "test": range(2000, 2032)}
SUMS = reasoning_gym.create_dataset("chain_sum", seed=0, max_terms=3, max_digits=1)
WORDS = reasoning_gym.create_dataset("spell_backward", seed=0, max_word_len=3)


def score_sum(response: str, row: dict) -> float:
    """reasoning-gym scores the last number of the response."""
    numbers = re.findall(r"-?\d+", response)
    return SUMS.score_answer(numbers[-1] if numbers else None, row)


class Spelling:
    """The environment makes its puzzle from the row's seed, and pays for the best try."""

    def reset(self, row: dict) -> str:
        self.puzzle, self.best = WORDS[row["seed"]], 0.0
        return self.puzzle["question"]

    def step(self, action: str) -> tuple[str, float, bool, dict]:
        words = re.findall(r"\w+", action)
        score = WORDS.score_answer(words[-1] if words else None, self.puzzle)
        gain, self.best = max(0.0, score - self.best), max(score, self.best)
        is_solved = score == 1
        return "That is wrong. Reply with one word.", gain, is_solved, {"solved": float(is_solved)}


def write_data(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for split, seeds in SEEDS.items():
        rows = {"sums": [SUMS[seed] for seed in seeds], "spelling": [{"seed": x} for x in seeds]}
        for name, own in rows.items():
            lines = [json.dumps(row) + "\n" for row in own]
            (folder / f"{name}-{split}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    write_data(Path("data/two_tasks"))
