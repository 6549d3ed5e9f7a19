"""Your own prompts and reward, from Python: teach a model to answer in about five words.

python examples/own_reward.py [key=value ...]
"""

import sys
from pathlib import Path

import asyncrl


def compute_score(
    data_source: str, solution_str: str, ground_truth: str, extra_info: dict
) -> float:
    names_the_capital = ground_truth.lower() in solution_str.lower()
    return names_the_capital - 0.1 * abs(len(solution_str.split()) - 5)


# Workers import this file for its reward, so training starts only when it is run.
if __name__ == "__main__":
    settings = {
        "run": {"steps": 10},
        "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {"train": str(Path(__file__).with_name("capitals.jsonl"))},
        "reward": {"fn": f"{__file__}:compute_score"},
        "batch": {"prompts": 2, "samples_per_prompt": 8},
        "rollout": {"max_new_tokens": 16},
        "learner": {"lr": 1e-5},
    }
    folder = asyncrl.train(asyncrl.load_config(settings, sys.argv[1:]))
    print(f"Each step's reward is in {folder / 'metrics.jsonl'}")
