"""Train from Python, and read the results: teach a model to keep to five words.

python examples/python_api.py [key=value ...]
"""

import json
import sys
from pathlib import Path

import asyncrl


def brevity(completions: list[str], **_: object) -> list[float]:  # as TRL would call it
    return [-abs(len(completion.split()) - 5) for completion in completions]


# Workers import this file for its reward, so training starts only when it is run.
if __name__ == "__main__":
    settings = {
        "run": {"steps": 10},
        "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {"train": str(Path(__file__).with_name("capitals.jsonl"))},
        "reward": {"fn": f"{__file__}:brevity"},
        "batch": {"prompts": 2, "samples_per_prompt": 8},
        "rollout": {"max_new_tokens": 16},
        "learner": {"lr": 1e-5},
    }
    folder = asyncrl.train(asyncrl.load_config(settings, sys.argv[1:]))
    with (folder / "metrics.jsonl").open() as rows:
        print("Rewards:", [round(json.loads(row)["reward/mean"], 2) for row in rows])
