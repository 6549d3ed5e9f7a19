"""The run that suffers the faults: how it is started, watched, ended and audited."""

import json
import random
import shutil
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.chaos.judge import Judge
from tests.support.audit import audit, read_jsonl, read_samples
from tests.support.live_run import LiveRun
from tests.support.tiny import SPECIAL, WORDS, make_model, make_task
from tests.support.triggers import Triggers

ROWS = 10
MAX_LAG = 2
FROZEN_S = 4
HANG_S = 180
RULES = ["wait", "split", "drop", "allow"]
TOOL_CALL = '<tool_call>{"name":"look_up","arguments":{"n":1}}</tool_call>'
SETTINGS = [
    "learner.pipeline_parallel=2",
    "rollout.replicas=2",
    "rollout.max_new_tokens=40",
    "rollout.chunk_tokens=4",
    "learner.lr=1e-6",  # so low that the responses keep varying, and some keep calling the tool
    f"staleness.max_lag={MAX_LAG}",
    "checkpoint.every_steps=4",
    "eval.every_steps=10",
    "reward={timeout_s: 2, retries: 0, workers: 2, max_workers: 4, max_requests: 16}",
    "env={timeout_s: 2, max_concurrent: 2}",
    "filter={low: 0.25, high: 0.75}",
    f"faults={{frozen_s: {FROZEN_S}, stall_s: 10, max_restarts: 1000}}",
]


class Victim:
    """Each start has the next overdue rule, and a filter unless that rule forbids one."""

    def __init__(self, scratch: Path, disk: Path, other_disk: Path, seed: int) -> None:
        self.chance, self.disk, self.folder = random.Random(seed), disk, disk / "run"
        self.triggers, self.judge = Triggers(scratch / "triggers"), Judge()
        self.code = Path(shutil.copy(Path(__file__).with_name("user_code.py"), scratch))
        task = make_task(scratch / "task", ROWS)
        make_model(scratch / "task" / "model", known=[*WORDS[:-1], TOOL_CALL])
        self.settings = [
            *task,
            *SETTINGS,
            f"data.eval={scratch / 'task' / 'data.jsonl'}",
            "reward.fn=" + json.dumps([f"{self.code}:score", self.judge.url]),
            f"env.tools=[{self.code}:look_up]",
        ]
        self.folder.mkdir()
        (self.folder / "checkpoints").symlink_to(other_disk)
        self.violations = Counter(
            {
                "processes or shared-memory files left": 0,
                "exits without the checkpoint that was possible": 0,
                "restarts without a fault": 0,
                "control codes in the output": 0,
            }
        )
        self.starts, self.exits_checked = seed, 0
        self.start()

    def start(self, *overrides: str) -> None:
        self.rule, self.starts = RULES[self.starts % len(RULES)], self.starts + 1
        keep = "all" if self.rule == "split" else "range"
        own = [f"staleness.overdue={self.rule}", f"filter.keep={keep}", "run.steps=1000000"]
        settings, triggers = [*self.settings, *own, *overrides], self.triggers
        self.run = LiveRun(
            self.folder, settings, triggers.environment, triggers.folder, is_piped=True
        )
        self.expected_restarts = 0

    def wait_until(self, condition: Callable[[], Any]) -> None:
        self.run.wait_until(condition, HANG_S)

    def wait_for_restart(self) -> None:
        self.expected_restarts += 1
        self.wait_until(lambda: self.run.status()["restarts"] >= self.expected_restarts)

    def wait_for_training(self) -> None:
        self.wait_until(self.run.all_ready)
        goal = self.run.status()["step"] + MAX_LAG + self.chance.randint(2, 6)
        self.wait_until(lambda: self.run.status()["step"] >= goal)

    def wait_for_exit(self, code: int, saying: str = "", can_save: bool = True) -> None:
        run = self.run
        ended = run.driver.wait(HANG_S)
        self.violations["processes or shared-memory files left"] += len(run.leftovers())
        run.reader.wait(HANG_S)
        if ended != code or saying not in run.output:
            raise RuntimeError(f"Expected exit code {code} and {saying!r}:\n{run.output[-3000:]}")
        needless = max(0, run.status()["restarts"] - self.expected_restarts)
        self.violations["restarts without a fault"] += needless
        self.violations["control codes in the output"] += run.output.count("\x1b")
        if can_save:
            self.exits_checked += 1
            last_step = read_jsonl(self.folder / "metrics.jsonl")[-1]["step"]
            is_saved = self.checkpoints()[-1].name == f"step-{last_step:06d}"
            self.violations["exits without the checkpoint that was possible"] += not is_saved

    def checkpoints(self) -> list[Path]:
        return sorted(self.folder.glob("checkpoints/step-*"))

    def finish(self) -> dict[str, int]:
        """Let the run end properly, and count the breaches of each promise."""
        self.run.driver.terminate()
        self.wait_for_exit(0)
        self.start(f"run.steps={self.run.status()['step'] + MAX_LAG + 5}")
        self.wait_for_exit(0)
        scored = [(sample, dict(sample["scores"])) for sample in read_samples(self.folder)]
        ledger = read_jsonl(self.folder / "ledger.jsonl")
        return {
            **audit(self.folder, ROWS),
            **self.violations,
            "scores of another response": sum(
                scores["score/words"] != sum(token >= len(SPECIAL) for token in sample["tokens"])
                for sample, scores in scored
            ),
            "scores from an edited file": sum(scores["score/version"] != 1 for _, scores in scored),
            "groups lost to the judge": sum("127.0.0.1" in x.get("detail", "") for x in ledger),
        }

    def coverage(self) -> dict[str, int]:
        """Count what the surviving history went through, to show that the audit had work to do."""
        steps, counts = read_jsonl(self.folder / "metrics.jsonl"), Counter[str]()
        counts["steps"] = len(steps)
        counts["evaluations"] = len(read_jsonl(self.folder / "evals.jsonl"))
        counts["exits that had to save"] = self.exits_checked
        counts["episodes with tool calls"] = sum(x["turns"] > 1 for x in read_samples(self.folder))
        for row in steps:
            counts[f"overdue groups under {row['staleness/overdue']}"] += row["overdue/groups"]
        for entry in read_jsonl(self.folder / "ledger.jsonl"):
            if entry["reason"]:
                counts[f"groups set aside for {entry['reason']}"] += 1
        return counts
