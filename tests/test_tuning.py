"""One run that goes through overdue rules by `asyncrl set`, with its loggers and its report."""

import html.parser
import json
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from asyncrl import load_config
from asyncrl.commands.report.verdict import verdict
from asyncrl.launch.preflight import preflight
from asyncrl.records import changes
from asyncrl.records.folder import RunFolder
from asyncrl.records.metrics.display import Display
from tests.conftest import assert_sound, command, finish
from tests.support import reference
from tests.support.audit import read_jsonl, read_samples
from tests.support.live_run import LiveRun
from tests.support.tiny import WORDS, make_model

slow = pytest.mark.slow
ATTACK = "</pre></script><img/src=x/onerror=alert(1)>"
SETTINGS = [
    "batch.samples_per_prompt=6",
    "rollout.max_new_tokens=300",
    "rollout.chunk_tokens=8",
    "learner.lr=1e-5",
    "learner.pipeline_parallel=2",
    "staleness={max_lag: 3, lead: 3, overdue: split}",
    "log={wandb_project: tests, tensorboard: true}",
    "eval={every_steps: 1000000, max_new_tokens: 4}",
]


@pytest.fixture(scope="module")
def tuned(task, task_folder, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("tuned")
    model = make_model(scratch / "model", known=[*WORDS[:40], *(ATTACK + x for x in WORDS[40:])])
    settings = [*task, *SETTINGS, f"model.path={model}", f"data.eval={task_folder}/data.jsonl"]
    offline = {
        "WANDB_MODE": "offline",
        "XDG_CACHE_HOME": str(scratch),
        "WANDB_CONFIG_DIR": str(scratch),
    }
    run = LiveRun(scratch / "<b>run", [*settings, "run.steps=1000000"], offline)

    def wait_for(rule, figure):
        def has_happened():
            rows = read_jsonl(run.folder / "metrics.jsonl")
            return sum(row[figure] > 0 for row in rows if row["staleness/overdue"] == rule) >= 2

        run.wait_until(has_happened)

    try:
        run.wait_for_step(1)
        wait_for("split", "overdue/tokens_wasted")
        command("report", run.folder, f"--out={scratch}/live.html").check_returncode()
        for unfit in ("staleness.publish_every=5", "staleness.overdue=later", "learner.lr=-1"):
            assert command("set", run.folder, unfit).returncode == 2
        rare = ["staleness.max_lag=5", "staleness.publish_every=4", "staleness.overdue=drop"]
        command("set", run.folder, *rare, "staleness.lead=5").check_returncode()
        wait_for("drop", "overdue/groups")
        tight = ["staleness.max_lag=1", "staleness.publish_every=1", "staleness.overdue=wait"]
        tight += ["staleness.lead=auto", "staleness.min_ess=0.01"]
        command("set", run.folder, *tight, "learner.lr=2e-5").check_returncode()
        wait_for("wait", "step")
        run.driver.terminate()
        steps = finish(run).status()["step"] + 8
        run = LiveRun(run.folder, [*settings, f"run.steps={steps}"], offline)
        yield finish(run)
    finally:
        run.kill()


@slow
def test_every_rule_keeps_the_bound_and_loses_no_prompt(tuned):
    assert_sound(tuned.folder)
    stragglers = [sample for sample in read_samples(tuned.folder) if sample["straggler"]]
    assert any(not sample["loss_mask"][0] and sample["loss_mask"][-1] for sample in stragglers)
    assert "overdue" in {row["reason"] for row in read_jsonl(tuned.folder / "ledger.jsonl")}
    assert tuned.leftovers() == []


@slow
def test_stragglers_train_as_transformers_says(tuned):
    rows = read_jsonl(tuned.folder / "metrics.jsonl")
    last = next(row["step"] for row in rows if row["overdue/tokens_wasted"])
    samples = [sample for sample in read_samples(tuned.folder) if sample["step"] <= last]
    _, norms = reference.replay(tuned.folder.parent / "model", samples, lr=1e-5)
    assert [row["grad_norm"] for row in rows[:last]] == pytest.approx(norms, rel=1e-3)


@slow
def test_changes_come_together_and_outlast_a_resume(tuned):
    keys = ["staleness/max_lag", "staleness/publish_every", "staleness/overdue", "lr"]
    keys += ["staleness/lead", "staleness/min_ess"]
    rows = read_jsonl(tuned.folder / "metrics.jsonl")
    seen = list(dict.fromkeys(tuple(row[key] for key in keys) for row in rows))
    assert seen == [
        (3, 1, "split", 1e-5, 3, None),
        (5, 4, "drop", 1e-5, 5, None),
        (1, 1, "wait", 2e-5, 1, 0.01),
    ]
    assert (rows[-1]["lr"], rows[-1]["lag/max"]) in [(2e-5, 0), (2e-5, 1)]
    assert "staleness.max_lag stays 1, as asyncrl set left it" in tuned.output
    folder = RunFolder(tuned.folder)
    newer_wish = load_config(folder.config, ["staleness.max_lag=7", "learner.lr=1e-5"])
    assert changes.kept_values(folder, newer_wish) == {"learner.lr": 2e-5}
    assert preflight(newer_wish).config.learner.lr == 1e-5  # given on top of its own config.yaml


@slow
def test_wandb_goes_on_in_the_same_run(tuned):
    files = sorted(tuned.folder.glob("wandb/offline-run-*/*.wandb"))
    assert (len(files), len({file.name for file in files})) == (2, 1)
    assert b"reward/mean" in files[1].read_bytes()
    assert "Logging to" not in tuned.output


@slow
def test_tensorboard_has_every_step(tuned):
    from tensorboardX.proto.event_pb2 import Event

    logged = {}
    for file in sorted(tuned.folder.glob("tensorboard/events.*")):
        data = file.read_bytes()
        while data:
            (size,) = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            logged |= {(x.tag, event.step): x.simple_value for x in event.summary.value}
    for row in read_jsonl(tuned.folder / "metrics.jsonl"):
        assert logged["reward/mean", row["step"]] == pytest.approx(row["reward/mean"])
    assert any(tag.startswith("eval/") for tag, _ in logged)


@slow
@pytest.mark.extended
def test_a_logger_that_fails_does_not_stop_training(start):
    settings = ["log.wandb_project=no/such:name", "run.steps=3"]
    run = finish(start(*settings, environment={"WANDB_MODE": "offline"}))
    assert "Logging to wandb failed" in run.output


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not {"src", "href", "onerror"} & dict(attributes).keys()

    def handle_data(self, data):
        self.text += data if self.lasttag not in ("script", "style") else ""


@slow
def test_the_report_is_whole_and_model_output_stays_text(tuned, cli):
    assert cli("report", tuned.folder, Path(__file__).parent / "stored/format-1/run")[0] == 0
    page = Page(tuned.folder / "report.html")
    assert (page.tags.count("section"), page.tags.count("b")) == (17, 2)
    assert ATTACK in page.text
    assert "and running" in Page(tuned.folder.parent / "live.html").text


@slow
def test_a_plan_from_the_run(tuned):
    words = ["plan", tuned.folder / "config.yaml", "--costs", tuned.folder, "--json"]
    plan = json.loads(subprocess.check_output([sys.executable, "-m", "asyncrl", *words]))
    assert plan["costs_origin"] == f"fitted to the run {tuned.folder}"
    assert plan["costs"]["train_token_s"] + plan["costs"]["train_pair_s"] > 0
    assert 0 < plan["configured"]["mean_lag"] <= 1


@pytest.mark.parametrize(
    ("max_lag", "rollout", "learner", "overdue", "setting"),
    [
        (2, 0.5, 0.95, 0, "learner.data_parallel"),
        (0, 0.6, 0.4, 0, "take turns"),
        (2, 1.0, 0.4, 1, "overdue=split"),
        (1, 0.6, 0.6, 0, "raise staleness.max_lag"),
        (2, 1.0, 0.4, 0, "rollout.replicas"),
    ],
)
def test_the_verdict_names_what_to_change(max_lag, rollout, learner, overdue, setting):
    row = {"step_s": 2, "busy/rollout": rollout, "busy/learner": learner, "overdue/groups": overdue}
    assert setting in verdict(load_config(None, [f"staleness.max_lag={max_lag}"]), [row] * 4)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [("lead: 2", "lead=auto"), ("lead: 6, min_ess: 0.9", "min_ess"), ("", "would gain little")],
)
def test_the_verdict_does_not_blame_a_bound_that_the_lead_stays_under(settings, advice):
    row = {"step_s": 2, "busy/rollout": 0.5, "busy/learner": 0.5, "staleness/lead": 2}
    config = load_config(None, [f"staleness={{max_lag: 8, {settings}}}"])
    assert advice in verdict(config, [row] * 4)


def test_the_display_shows_length_truncation_lead_and_mismatch(capsys):
    row = {"step": 1, "skipped": False, "step_s": 1, "tokens/sampled_per_s": 50, "reward/mean": 0}
    row |= {"busy/rollout": 1, "busy/learner": 1, "lag/mean": 1.5, "lag/max": 3}
    row |= {"tokens/response": 1234.4, "responses/truncated": 0.25, "staleness/lead": 2}
    Display(9, "reward").show("step", row | {"mismatch/abs_logprob_gap": 0.0123})
    shown = "length 1,234 (25% truncated) | lag 1.5 (max 3, lead 2) | mismatch 0.012"
    assert shown in capsys.readouterr().out
    Display(9, "reward").show("step", row | {"kl/teacher": 0.5, "critic/loss": 0.25})
    assert "truncated) | KL to the teacher 0.500 | critic's loss 0.250 |" in capsys.readouterr().out
