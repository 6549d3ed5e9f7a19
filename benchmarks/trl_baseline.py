"""TRL's GRPOTrainer on the work in a JSON file. `versus_trl.py` runs it in its own environment."""

import json
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer, __version__

# By its path, since this environment does not have asyncrl's other dependencies.
MATH_REWARD = Path(__file__).parents[1] / "asyncrl" / "tasks" / "rewards" / "math_answer.py"
compute_score = runpy.run_path(str(MATH_REWARD))["compute_score"]


class Stopwatch(TrainerCallback):
    """It also ends the run once the mean reward of a few steps has reached the goal."""

    def __init__(self, goal: float, window: int) -> None:
        self.goal, self.window = goal, window
        self.times: list[float] = []

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self.began = time.monotonic()

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.times.append(time.monotonic() - self.began)

    def on_log(self, args: object, state: Any, control: Any, **kwargs: object) -> None:
        rewards = [row["reward"] for row in state.log_history if "reward" in row]
        if sum(rewards[-self.window :]) / self.window >= self.goal and len(rewards) >= self.window:
            control.should_training_stop = True


def reward(completions: list, answer: list[str], **_: object) -> list[float]:
    pairs = zip(completions, answer, strict=True)
    return [compute_score(completion[0]["content"], expected) for completion, expected in pairs]


def main(work_file: Path, result_file: Path) -> None:
    work = json.loads(work_file.read_text())
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in work["rows"]]
    responses = work["prompts"] * work["samples"]
    settings = GRPOConfig(
        output_dir=str(result_file.parent / "trl"),
        max_steps=work["steps"],
        num_generations=work["samples"],
        per_device_train_batch_size=work["micro_batch"],
        gradient_accumulation_steps=responses // work["micro_batch"],
        max_completion_length=work["max_new_tokens"],
        temperature=work["temperature"],
        learning_rate=work["lr"],
        lr_scheduler_type="constant",
        seed=work["seed"],
        shuffle_dataset=False,
        beta=0.0,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        model_init_kwargs={"dtype": torch.float32},
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    stopwatch = Stopwatch(*work["goal"])
    trainer = GRPOTrainer(
        model=work["model"],
        reward_funcs=reward,
        args=settings,
        train_dataset=Dataset.from_list(rows),
        callbacks=[stopwatch],
    )
    trainer.train()
    history = [row for row in trainer.state.log_history if "reward" in row]
    result = {
        "name": f"TRL {__version__}",
        "times": stopwatch.times,
        "rewards": [row["reward"] for row in history],
        "lengths": [row["completions/mean_length"] for row in history],
    }
    result_file.write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
