"""Data is read as its own trainer would read it, and `check` shows what the model will see."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from asyncrl import ConfigError, load_config
from asyncrl.launch.preflight import preflight
from asyncrl.tasks.data import prepare
from asyncrl.tasks.data.table import PromptTable, save_table
from tests.support.tiny import make_model
from tests.test_render import TURNS, WITH_TOOLS, renderer_with

STORED = Path(__file__).parent / "stored/format-1"
CHAT = [{"role": "user", "content": "Hi"}]
ASKED = "<|user|>Hi<|end|>\n<|assistant|>"
WITH_SYSTEM = "<|system|>Be brief.<|end|>\n" + ASKED
GAUGE = {
    "name": "gauge",
    "parameters": {"type": "object", "properties": {"at": {"type": "string"}}},
}
OTHER_ENDING = "data.chat_template=" + TURNS.replace("<|end|>", "<|tool|>")
TOOL = {"type": "function", "function": GAUGE}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """This model's tokenizer keeps every character, so that a prompt can be read back."""
    folder = make_model(tmp_path_factory.mktemp("model"), vocab_size=272)
    renderer_with(WITH_TOOLS).tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def check(cli, model, tmp_path):
    """Run `check --json` on these rows, and return its report, or its error if it refuses them."""

    def check(rows, *overrides, name="d.jsonl"):
        if isinstance(rows, str):
            (tmp_path / name).write_text(rows)
        elif name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(rows), tmp_path / name)
        else:
            (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = [f"model.path={model}", f"data.train={name}", "run.device=cpu", *overrides]
        code, output, error = cli("check", *settings, "--json")
        assert code in (0, 2) and "Traceback" not in error
        return error if code else json.loads(output)

    return check


SHAREGPT = [{"from": "system", "value": "Be brief."}, {"from": "human", "value": "Hi"}]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"conversations": SHAREGPT}, WITH_SYSTEM),
        ({"conversations": json.dumps(SHAREGPT)}, WITH_SYSTEM),
        ({"conversations": SHAREGPT[1:], "system": "Be brief."}, WITH_SYSTEM),
        ({"context_messages": CHAT}, ASKED),
        ({"prompt": {"role": ["system", "user"], "content": ["Be brief.", "Hi"]}}, WITH_SYSTEM),
        ({"question": "Hi", "system_prompt": "Be brief."}, WITH_SYSTEM),
        ({"question": "Hi", "system": "linux", "images": [], "tools": None}, ASKED),
        ({"question": "Hi", "system": "请简短。"}, WITH_SYSTEM.replace("Be brief.", "请简短。")),
        ({"instruction": "Hi", "input": ""}, ASKED),
        ({"instruction": "Hi", "input": 0}, ASKED.replace("Hi", "Hi\n\n0")),
        ({"instruction": "Hi", "conversations": SHAREGPT}, WITH_SYSTEM),
        ({"instruction": "Hi", "input": CHAT}, ASKED),
        ({"instruction": "Add.", "input": "3, 4"}, ASKED.replace("Hi", "Add.\n\n3, 4")),
        ({"problem": "Hi", "messages": [*CHAT, {"role": "assistant", "content": "7"}]}, ASKED),
        ({"prompt": CHAT, "question": "raw", "reward_model": {"ground_truth": "7"}}, ASKED),
    ],
)
def test_a_prompt_in_a_common_layout(check, row, expected):
    report = check([row | {"answer": "7"}])
    assert (report["first_prompt_text"], report["warnings"]) == (expected, [])


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"solution": ["Five works, by case 2."], "final_answer": ["5"]}, ["5"]),
        ({"solution": "So 5, by case 2.", "expected_answer": "5"}, "5"),
        ({"answer": 5, "reward_model": {"ground_truth": "5"}}, "5"),
        ({"answer": "2 + 3\n#### 5", "reward_model": {"ground_truth": "5"}}, "5"),
        ({"answer": "5", "label": 5.0}, "5"),
        ({"target": "5"}, "5"),
        ({"answer": float("inf")}, "Infinity"),
        ({"reward_model": {"ground_truth": float("-inf")}}, "-Infinity"),
    ],
)
def test_the_answer_is_chosen_as_its_own_trainer_would(check, row, answer):
    report = check([{"prompt": "Hi"} | row])
    assert (report["first"]["answer"], report["warnings"]) == (answer, [])
    assert report["reference_rewards"][0] | {"source": ""} == {"source": "", "rows": 1, "mean": 1}


def test_a_csv_may_have_the_word_sum_and_the_answer_infinity(check):
    report = check("question,answer\nsum,Infinity\nTotal,the whole\n", name="d.csv")
    assert (report["rows"], report["first"]) == (2, {"prompt": "sum", "answer": "Infinity"})


PLAIN = {"prompt": "Hi", "answer": "7"}


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"label": "8"}, "answer and label differ. Set data.answer_key"),
        ({"answer": []}, "answer is missing or empty"),
        ({"prompt": "<image> Hi", "images": ["a.png"]}, "the column images would not reach"),
        ({"Video": {"path": "a.mp4"}}, "the column Video would not reach"),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, "prompt has content that"),
        ({"tools": ["calculator"]}, "the column tools would not reach"),
        ({"prompt": ASKED, "tools": [TOOL]}, "the column tools would not reach"),
        ({"prompt": SHAREGPT, "system": "Be slow."}, "the column system would not reach"),
    ],
)
def test_a_row_that_cannot_be_used_is_named(check, second, message):
    first = PLAIN | {"label": "7"}
    assert f"d.jsonl, line 2: {message}" in check([first, first | second])


@pytest.mark.parametrize("column", ["Conversations", "chat"])
def test_a_chat_that_ends_with_its_answer_is_refused(check, column):
    row = {column: [*CHAT, {"role": "assistant", "content": "7"}], "answer": "7"}
    assert f"line 1: {column} ends with the assistant's reply" in check([row])


def test_errors_from_tokenising_name_the_file_and_the_line(check, tmp_path):
    (tmp_path / "all").mkdir()
    (tmp_path / "all/a.jsonl").write_text(json.dumps(PLAIN | {"level": 1}))
    text, folder = "\n" + json.dumps(PLAIN | {"prompt": "long " * 500}), "data.train=all"
    for more in ([], ["data.prompt_template={{ level }}"]):
        assert "b.jsonl, line 2, which is row 1" in check(text, folder, *more, name="all/b.jsonl")


READERS = {
    "a parameter": ("reward.fn=r.py:f", "def f(completions, images): return [1]"),
    "the row": ("reward.fn=r.py:f", "def f(response, row): return len(row['images'])"),
    "an environment": ("env.fn=r.py:f", "async def f(row, generate): row.get('images')"),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_column_that_code_reads_is_not_refused(check, tmp_path, reader):
    rows, (setting, source) = [PLAIN | {"images": ["a.png"]}], READERS[reader]
    (tmp_path / "r.py").write_text(source)
    assert check(rows, setting)["rows"] == 1
    (tmp_path / "r.py").write_text(source.replace("images", "answer"))
    assert "data.ignore_columns=[images]" in check(rows, setting)


def test_a_setting_leaves_columns_out(check):
    rows = [PLAIN | {"images": ["a.png"], "tools": [TOOL]}]
    assert check(rows, "data.ignore_columns=[images,tools]")["first_prompt_text"] == ASKED


@pytest.mark.parametrize("tools", [[TOOL], [GAUGE], json.dumps([TOOL]), [json.dumps(GAUGE)]])
def test_a_rows_tools_are_in_its_prompt(check, tools):
    other = {"name": "clock", "parameters": {"type": "object", "properties": {"zone": {"a": 1}}}}
    rows = [PLAIN | {"tools": tools}, PLAIN | {"tools": [other] if tools == [GAUGE] else None}]
    text = check(rows, name="d.parquet")["first_prompt_text"]
    assert text == f"Use <tool_call> for {json.dumps([TOOL])}{ASKED}"
    described = check(rows, f"data.chat_template={TURNS}")["first_prompt_text"]
    assert f"You can call these functions:\n{json.dumps(GAUGE)}" in described


@pytest.mark.parametrize("system", [f"You have {json.dumps(GAUGE)}.", "Use gauge if need be."])
def test_tools_are_described_once_whatever_the_system_message_says(check, system):
    chat = [{"role": "system", "content": system}, *CHAT]
    report = check([PLAIN | {"prompt": chat, "tools": [TOOL]}])
    assert report["first_prompt_text"].count(json.dumps(GAUGE)) == 1


def test_a_row_that_is_tokenised_when_drawn_has_its_tools_too(check, model, tmp_path, monkeypatch):
    monkeypatch.setitem(prepare.TOKENISED_CHARACTERS, "small", 1)
    check([PLAIN | {"tools": [TOOL]}] * 2)
    (source,) = preflight(load_config(None, [f"model.path={model}", "data.train=d.jsonl"])).train
    save_table(tmp_path / "live/t", source.info, source.spool, source.index)
    table = PromptTable(tmp_path / "live/t", lambda _: renderer_with(WITH_TOOLS), 2048)
    assert (source.untokenised, table[1].tokens) == (1, table[0].tokens)


@pytest.mark.parametrize(
    ("row", "overrides", "warning"),
    [
        (
            {"prompt": [{"role": "user", "content": ASKED}]},
            [],
            "line 1: the prompt is templated twice",
        ),
        ({"prompt": "<|im_start|>user\nHi"}, [], "line 1: the prompt is templated twice"),
        ({}, [OTHER_ENDING], "<|tool|>, which is no stop token"),
        ({"choices": ["up", "down"]}, [], "the column choices would not reach the model"),
        ({"choices": {"text": ["up"], "label": ["H"]}}, [], "the column choices would not reach"),
        ({"options": [10, 20]}, [], "the column options would not reach"),
        ({"final_answer": "8"}, [], "which differs from final_answer"),
        ({"answer": "It must be seven, as case 2 shows."}, [], "are sentences with no final"),
        (
            {},
            ["reward.fn=regex", "reward.args.pattern='=(.*)'"],
            "1 of 1 sampled references score 0",
        ),
    ],
)
def test_a_warning(check, row, overrides, warning):
    (given,) = check([PLAIN | row], *overrides)["warnings"]
    assert warning in given


def test_the_advice_for_a_turn_that_cannot_end_works(check):
    (warning,) = check([PLAIN], OTHER_ENDING)["warnings"]
    report = check([PLAIN], OTHER_ENDING, warning.split()[-1].removesuffix("."))
    assert (report["stop_tokens"], report["warnings"]) == ([1, 5], [])


def test_references_are_given_to_the_users_reward_in_the_form_that_it_wants(check, tmp_path):
    (tmp_path / "r.py").write_text(
        "def score(solution_str, ground_truth):\n"
        "    return 2 * (solution_str == f'#### {int(ground_truth)}')"
    )
    rows = [PLAIN | {"answer": answer} for answer in ["7", "07", "seven"]]
    report = check(rows, "reward.fn=r.py:score")
    assert [(each["rows"], each["mean"]) for each in report["reference_rewards"]] == [(2, 1)]
    scores_0, fails = report["warnings"]
    assert "score 0" in scores_0 and "line 2, which is row 1: answer is '07'" in scores_0
    assert "make the reward fail" in fails and "ValueError" in fails


def test_references_are_also_tried_in_the_tags_that_the_prompt_names(check):
    pattern = ["reward.fn=regex", "reward.args.pattern=<sum>(.*)</sum>"]
    report = check([PLAIN | {"prompt": "Answer in <sum></sum> tags."}], *pattern)
    assert (report["reference_rewards"][0]["mean"], report["warnings"]) == (1, [])


def test_check_shows_the_prompt_as_text(check, cli, model):
    check([PLAIN | {"prompt": "Hi\x1b[2J"}])
    text = cli("check", f"model.path={model}", "data.train=d.jsonl")[1]
    assert "| <|user|>Hi\\x1b[2J<|end|>\n         | <|assistant|>\n" in text
    assert "stops    <|end|> (1)" in text and "score 1 on average" in text


def test_a_run_of_the_first_release_keeps_its_columns(tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path / "stored")
    monkeypatch.chdir(tmp_path / "stored")
    config = load_config("run/config.yaml", ["run.steps=100", "learner.megatron_args={}"])
    data = Path(config.data.train)
    more = {"tools": [TOOL], "images": ["a.png"], "system": "w1 w2", "instruction": "w3"}
    rows = [json.loads(line) | more for line in data.read_text().splitlines()]
    for row in rows:
        row |= {"solution": row.pop("answer"), "final_answer": 1}
    data.write_text("\n".join(map(json.dumps, rows)))
    for _ in range(2):  # the first resume writes the run's identity anew
        checked = preflight(config)
        assert checked.resume_step and checked.train[0].info.columns.answer == "solution"
        assert sum("would not reach the model" in text for text in checked.warnings) == 4
        checked.folder.mark(checked.identity)
    config.run.dir = "new"
    with pytest.raises(ConfigError, match="the column images"):
        preflight(config)
