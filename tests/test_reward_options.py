"""Rewards load from packages and factories, and get groups, chats and tags when they need them."""

import json
import sys
from contextlib import closing

import pytest
from tokenizers import Tokenizer, models

from asyncrl import ConfigError, load_config
from asyncrl.launch.preflight.resolve import resolve_names
from asyncrl.rollout.responses import ResponseDecoder
from asyncrl.tasks.rewards.load import check_reward, group_pool, load_reward, reward_pool
from asyncrl.tasks.rewards.response import Response, Score
from asyncrl.tasks.rewards.results import as_scores
from asyncrl.trajectory import Ints, Prompt, Trajectory
from tests.conftest import assert_sound, finish
from tests.support.audit import read_samples

ROW = {"problem": "3 + 4?", "solution": "7"}
REFERENCE = {
    "data_source": "",
    "prompt_key": "problem",
    "prompt": "3 + 4?",
    "answer": "7",
    "row": ROW,
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write files into the working directory, and return the reward that the overrides name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(files, *overrides):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return resolve_names(load_config(None, overrides), data=False).reward

    yield write
    for name in [name for name in sys.modules if name.startswith("graders")]:
        del sys.modules[name]


def rewards_of(cli, rows, *overrides):
    with open("rows.jsonl", "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    code, output, error = cli("score", "rows.jsonl", *overrides)
    assert code == 0, error
    return [json.loads(line)["reward"] for line in output.splitlines()]


HELPER = "def agree(a, b): return a == b"
SCORE = "\ndef score(solution_str, ground_truth): return agree(solution_str, ground_truth)"
PACKAGES = {
    "relative": {"graders/__init__.py": "", "graders/m/s.py": "from ..util import agree" + SCORE},
    "relative, with no init": {"graders/m/s.py": "from ..util import agree" + SCORE},
    "absolute, with no init": {"graders/m/s.py": "from graders.util import agree" + SCORE},
    "from the init": {
        "graders/__init__.py": "from graders.util import agree",
        "graders/m/__init__.py": "from .. import agree",
        "graders/m/s.py": "from . import agree" + SCORE,
    },
    "an init that cannot run, and is not needed": {
        "graders/m/__init__.py": "import absent_package",
        "graders/m/s.py": HELPER + SCORE,
    },
}


@pytest.mark.parametrize("name", ["graders/m/s.py:score", "graders.m.s:score", "graders.m.s.score"])
@pytest.mark.parametrize("package", PACKAGES)
def test_a_reward_inside_a_package(write, package, name):
    settings = write(PACKAGES[package] | {"graders/util.py": HELPER}, f"reward.fn={name}")
    assert [load_reward(settings)(Response(x, REFERENCE)).reward for x in "78"] == [1, 0]


def test_a_package_may_have_a_dot_in_its_folders_name(write):
    files = {"v1.2/__init__.py": "", "v1.2/util.py": HELPER}
    settings = write(
        files | {"v1.2/s.py": "from .util import agree" + SCORE}, "reward.fn=v1.2/s.py:score"
    )
    assert load_reward(settings)(Response("7", REFERENCE)).reward == 1


def test_a_worker_runs_the_checked_version_of_a_package(write, tmp_path):
    files = PACKAGES["from the init"] | {"graders/util.py": HELPER}
    settings = write(files, "reward.fn=graders.m.s:score")
    check_reward(settings)
    for name in files:
        (tmp_path / name).unlink()
    with closing(reward_pool(settings, start_s=120)) as pool:
        assert pool.submit(Response("7", REFERENCE)).result(120).value == Score(1.0)


def test_an_installed_package_keeps_its_name(write, tmp_path):
    sys.path.append(str(tmp_path / "site-packages"))
    settings = write({"site-packages/graders/s.py": HELPER + SCORE}, "reward.fn=graders.s:score")
    assert settings.fn == "graders.s:score"
    assert load_reward(settings)(Response("7", REFERENCE)).reward == 1
    with pytest.raises(ConfigError, match=r"there is no module graders\.t"):
        write({}, "reward.fn=graders.t:score")


def test_a_factory_gets_the_args(write):
    files = {"r.py": "def make(worth): return lambda completions: [worth]"}
    settings = write(files, "reward.fn=r.py:make", "reward.args.worth=3")
    assert load_reward(settings)(Response("", REFERENCE)).reward == 3
    with pytest.raises(ConfigError, match=r"reward\.args\. That call raised .*'worth'"):
        check_reward(write({}, "reward.fn=r.py:make"))


def test_a_trl_reward_gets_a_chat_for_a_text_prompt_on_request(write):
    source = (
        "def f(prompts, completions, solution, **kwargs):\n"
        "    asked = prompts[0][-1]['content']\n"
        "    return [completions[0][0]['content'] == solution[0] and asked == '3 + 4?']"
    )
    with pytest.raises(RuntimeError, match="give its entry chat: true"):
        load_reward(write({"r.py": source}, "reward.fn=r.py:f"))(Response("7", REFERENCE))
    settings = write({}, "reward.fn={fn: r.py:f, chat: true}")
    assert load_reward(settings)(Response("7", REFERENCE)).reward == 1


RELATIVE_LENGTH = """
def f(completions, **kwargs):
    lengths = list(map(len, completions))
    return [(length - min(lengths)) / (max(lengths) - min(lengths)) for length in lengths]
def one(solution_str): return 1
"""


def test_a_reward_gets_a_whole_group_on_request(write, cli):
    settings = write({"r.py": RELATIVE_LENGTH}, "reward.fn=r.py:f")
    with pytest.raises(RuntimeError, match="give its entry batch: group"):
        load_reward(settings)(Response("7", REFERENCE))
    texts = [("a", "7"), ("b", "So 7"), ("a", "So, 8"), ("b", "7"), ("a", "= 7")]
    rows = [{"prompt": prompt, "response": text, "answer": 7} for prompt, text in texts]
    both = "reward.fn=[{fn: r.py:f, batch: group}, {fn: math, weight: 10}]"
    assert rewards_of(cli, rows, both) == [10, 11, 1, 10, 10.5]


def test_a_group_fails_as_a_whole(write):
    settings = write(
        {"r.py": RELATIVE_LENGTH}, "reward.fn={fn: r.py:f, batch: group}", "reward.retries=0"
    )
    with (
        closing(reward_pool(settings, 120)) as scorer,
        closing(group_pool(settings, 120, scorer)) as groups,
    ):
        assert (
            "ZeroDivisionError" in groups.submit([Response("7", REFERENCE)] * 2).result(120).error
        )


@pytest.mark.parametrize(
    "result",
    [
        [{"overall": 1, "acc": 3}, {"overall": 2, "acc": 4}],
        {"rewards": [1, 2], "extra_logs": {"acc": [3, 4]}},
        ([1, 2], [{"acc": 3}, {"acc": 4}]),
    ],
)
def test_a_groups_result_is_dealt_to_its_responses(result):
    assert as_scores(result, 2, "f", False) == [Score(1, {"acc": 3}), Score(2, {"acc": 4})]
    with pytest.raises(TypeError, match="not a list of 3 rewards"):
        as_scores(result, 3, "f", False)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["reward.fn={fn: r.py:one, batch: group}"], "takes one response"),
        (["reward.fn={fn: r.py:one, chat: true}"], "needs TRL's completions"),
        (["reward.fn={fn: math, batch: group}"], "for your own code"),
        (["reward.fn={fn: r.py:f, batch: group}", "staleness.overdue=split"], "batch: group needs"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(write, overrides, message):
    with pytest.raises(ConfigError, match=message):
        check_reward(write({"r.py": RELATIVE_LENGTH}, *overrides))


@pytest.mark.slow
def test_a_run_scores_groups_that_two_replicas_have_sampled(start, task_folder, tmp_path):
    source = "def f(completion_ids):\n    sums = list(map(sum, completion_ids))\n"
    source += "    return [each / sum(sums) for each in sums]"
    (tmp_path / "r.py").write_text(source)
    settings = [f"reward.fn={{fn: '{tmp_path / 'r.py'}:f', batch: group}}", "run.steps=3"]
    settings += [f"data.eval={task_folder / 'data.jsonl'}", "eval={samples: 2, temperature: 1}"]
    run = finish(start(*settings, "rollout.replicas=2", "rollout.max_running=3"))
    assert_sound(run.folder)
    samples = read_samples(run.folder)
    for sample in samples:
        whole = sum(sum(x["tokens"]) for x in samples if x["group"] == sample["group"])
        assert sample["reward"] == pytest.approx(sum(sample["tokens"]) / whole)
    evaluations = (run.folder / "evals.jsonl").read_text().splitlines()
    assert [json.loads(line)["reward/mean"] for line in evaluations] == pytest.approx([0.5] * 2)


def test_a_callable_class_gets_tokens_under_score(write, cli, task_folder, task):
    source = "class Count:\n    def __call__(self, completion_ids): return [len(completion_ids[0])]"
    write({"r.py": source})
    model = f"model.path={task_folder / 'model'}"
    assert rewards_of(cli, [{"response": "w1 w2 w3"}], "reward.fn=r.py:Count", model) == [3]


WORDS = ["<think>", "</think>", "<answer>", "</answer>", "<end>", "\\boxed{6}", "7", "?"]


def decoded(prompt, response, specials, finish="stop"):
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    tokenizer.add_special_tokens([*specials, "<end>"])
    ids = [Ints(map(WORDS.index, text.split())) for text in (prompt, response)]
    decoder = ResponseDecoder(tokenizer, stop_tokens=[WORDS.index("<end>")])
    return decoder.response_of(
        Trajectory(ids[1], finish=finish), Prompt("", 0, ids[0], ""), REFERENCE, 99
    )


@pytest.mark.parametrize("specials", [[], WORDS[:2], WORDS[:4]], ids=["text", "think", "all"])
@pytest.mark.parametrize(
    ("prompt", "response", "finish", "scores"),
    [
        ("?", "<think> \\boxed{6} </think> <answer> 7 </answer> <end>", "stop", (1, 1)),
        ("? <think>", "\\boxed{6} </think> <answer> 7 </answer> <end>", "stop", (1, 1)),
        ("?", "\\boxed{6} </think> <answer> 7 </answer> <end>", "stop", (0, 1)),
        ("? <think>", "7 <end>", "stop", (0, 1)),
        ("? <think>", "7", "length", (0, 0)),
    ],
)
def test_format_and_math_see_the_tags_as_produced(
    write, specials, prompt, response, finish, scores
):
    reward = load_reward(write({}, "reward.fn=[format, math]"))
    assert tuple(reward(decoded(prompt, response, specials, finish)).parts.values()) == scores


def test_a_pattern_for_the_plain_text_still_matches(write):
    reward = load_reward(write({}, "reward.fn=format", "reward.args.pattern='7 </think> 7'"))
    assert reward(decoded("? <think>", "7 </think> 7 <end>", specials=[])).reward == 1


def test_score_knows_that_the_template_opens_the_thinking(cli, task, task_folder):
    rows = [{"response": "Hm.</think><answer>7</answer>"}]
    settings = ["reward.fn=format", f"model.path={task_folder / 'model'}"]
    opening = "data.chat_template={{ messages[0].content }} <bot> <think>"
    assert rewards_of(cli, rows, *settings, opening) == [1]
    assert rewards_of(cli, rows, *settings) == [0]
