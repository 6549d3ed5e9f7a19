"""These tests follow files, as people save them, to prompts in a seeded order."""

import gzip
import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from asyncrl import ConfigError
from asyncrl.config.task import DataSettings, DataSource
from asyncrl.tasks.data import arithmetic, prepare
from asyncrl.tasks.data.files import is_on_hub
from asyncrl.tasks.data.mixture import Mixture
from asyncrl.tasks.data.render import Renderer
from asyncrl.tasks.data.rows import MAX_DEPTH, MAX_ROW_BYTES
from asyncrl.tasks.data.table import BadPrompt, PromptTable, save_table
from tests.conftest import shared_data

ROWS = [{"question": "w1 w2", "answer": "007"}, {"question": "w3", "answer": "4"}]
EXPECTED = [([3, 6, 7, 0, 4], "007"), ([3, 8, 0, 4], "4")]
LINES = "\n\n".join(map(json.dumps, ROWS)) + "\n"
CHAT = [{"role": "user", "content": "w1 w2"}]


@pytest.fixture(scope="module")
def renderer(task, task_folder):
    tokenizer = AutoTokenizer.from_pretrained(task_folder / "model")
    return Renderer(tokenizer, DataSettings(train="unused"), tools=[])


@pytest.fixture
def read(renderer, tmp_path):
    """Read a source as a run does: the driver prepares it, and the queue opens its table."""

    def read(path, limit=None, held_out=False, **keys):
        needs = prepare.RowRequirements({"prompt", "answer"}, limit, 2048, compares_numbers=True)
        prepared = prepare.prepare(DataSource(path=str(path), **keys), needs, renderer, held_out)
        save_table(tmp_path / "live" / "t", prepared.info, prepared.spool, prepared.index)
        return PromptTable(tmp_path / "live" / "t", lambda _: renderer, limit or 2048)

    return read


def content(table):
    prompts = [table[place] for place in range(len(table))]
    return [(list(each.tokens), json.loads(each.reference)["answer"]) for each in prompts]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("d.jsonl", LINES),
        ("d.json", LINES),
        ("d.jsonl", json.dumps(ROWS, indent=2)),
        ("d.json", json.dumps(ROWS, indent=2)),
        ("d.json", json.dumps({"version": 1, "data": ROWS})),
        ("d.csv", "question,answer\nw1 w2,007\nw3,4"),
        ("d.tsv", "question\tanswer\nw1 w2\t007\nw3\t4\n"),
        ("d.CSV", 'Sums, 2nd set\n\n QUESTION ;Answer;\n"w1\nw2";007;\n;;\n\nw3;4;\n'),
        ("d.csv", "Question\n,question,answer\n0,w1 w2,007\n,question,answer\n1,w3,4\n"),
    ],
)
def test_a_text_file(read, tmp_path, name, text, encoding, newline):
    (tmp_path / name).write_text(text, encoding, newline=newline)
    assert content(read(tmp_path / name)) == EXPECTED


def test_a_folder_keeps_its_splits_apart(read, tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "d" / "train-0.jsonl.gz").write_bytes(gzip.compress(json.dumps(ROWS[0]).encode()))
    pq.write_table(pa.Table.from_pylist(ROWS[1:]), tmp_path / "d" / "Val.parquet")
    assert content(read(tmp_path / "d")) == EXPECTED[:1]
    assert content(read(tmp_path / "d", held_out=True)) == EXPECTED[1:]
    assert content(read(tmp_path / "d@val")) == EXPECTED[1:]


def test_datasets_saved_and_by_name(read, tmp_path, monkeypatch):
    import datasets

    splits = {"train": ROWS, "validation": ROWS[1:]}
    saved = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()})
    saved.save_to_disk(tmp_path / "d")
    assert content(read(tmp_path / "d")) == content(read(tmp_path / "d" / "train")) == EXPECTED
    assert content(read(tmp_path / "d", held_out=True)) == EXPECTED[1:]

    def load_dataset(name, subset, split):  # stands in for the Hub
        assert (name, subset) == ("owner/sums", "main")
        return saved[split] if split else saved

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert content(read("owner/sums:main")) == EXPECTED
    assert content(read("owner/sums:main@validation")) == EXPECTED[1:]
    assert not is_on_hub("data/absent.jsonl")


@pytest.mark.parametrize("prompt", [CHAT, json.dumps(CHAT), repr(CHAT), "<user> w1 w2 <pad> <bot>"])
@pytest.mark.parametrize("answer", ["007", 7.5, ["a", "b"], {"name": "f", "arguments": {"n": 1}}])
def test_the_layout_of_verl_with_any_prompt_and_answer(read, tmp_path, prompt, answer):
    row = {
        "data_source": "sums",
        "prompt": prompt,
        "reward_model": {"ground_truth": answer},
        "n": 9,
    }
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "d.parquet")
    table = read(tmp_path / "d.parquet")
    assert content(table) == [(EXPECTED[0][0], answer)]
    reference = json.loads(table[0].reference)
    assert (reference["data_source"], reference["row"]) == ("sums", row)


CALL = {"name": "add", "arguments": {"terms": {"a": 3, "b": 4.5}, "exact": True}}
# By the name of a public data set: a made-up row in its layout, and the answer in that row.
LAYOUTS = {
    "verl_gsm8k.parquet": (
        {
            "data_source": "sums",
            "prompt": CHAT,
            "ability": "math",
            "reward_model": {"ground_truth": "7", "style": "rule"},
            "extra_info": {"answer": "3 + 4\n#### 7", "index": 0, "question": "w3", "split": "a"},
        },
        "7",
    ),
    "easyr1_math500.jsonl": (
        {"problem": "w1 w2", "solution": "So $\\boxed{7}$.", "answer": "7", "level": 2},
        "7",
    ),
    "slime_dapo.jsonl": (
        {"prompt": CHAT, "label": "\\boxed{7}", "metadata": {"instance_id": "sum-0"}},
        "\\boxed{7}",
    ),
    "openrlhf_search.jsonl": (
        {"idx": 4, "question": "w1 w2", "answer": "seven", "pred_anses": ["", " six "]},
        "seven",
    ),
    "oat_amc": ({"problem": "w1 w2", "answer": 7.0, "difficulty": 2.0}, 7.0),
    "trl_tool_calls.jsonl": ({"prompt": "w1 w2", "tool_call": CALL}, CALL),
}
KEYS = {"trl_tool_calls.jsonl": {"answer_key": "tool_call"}}
PUBLIC_ROWS = {
    "verl_gsm8k.parquet": 1319,
    "easyr1_math500.jsonl": 500,
    "slime_dapo.jsonl": 200,
    "openrlhf_search.jsonl": 350,
    "oat_amc": 83,
    "trl_tool_calls.jsonl": 100,
}


def write_rows(path, rows):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:  # a folder, as `datasets` saves one
        path.mkdir()
        (path / "state.json").write_text('{"_data_files": [{"filename": "data.arrow"}]}')
        table = pa.Table.from_pylist(rows)
        with pa.ipc.new_stream(str(path / "data.arrow"), table.schema) as writer:
            writer.write_table(table)


@pytest.mark.parametrize("name", LAYOUTS)
def test_public_layouts(read, tmp_path, name):
    (row, answer), keys = LAYOUTS[name], KEYS.get(name, {})
    write_rows(tmp_path / name, [row, row])
    assert content(read(tmp_path / name, **keys)) == [(EXPECTED[0][0], answer)] * 2
    for path in shared_data(f"layouts/{name}"):
        assert len(read(path, **keys)) == PUBLIC_ROWS[name]


def test_a_skipped_row_keeps_the_others_numbers(read, tmp_path):
    (tmp_path / "d.jsonl").write_text(LINES)
    table = read(tmp_path / "d.jsonl", limit=4)
    assert (len(table), table[0].row) == (1, 1)


def test_a_large_source_is_tokenised_as_it_is_drawn(read, tmp_path, monkeypatch):
    monkeypatch.setitem(prepare.TOKENISED_CHARACTERS, "small", 1)
    rows = [*ROWS, *({"question": "w1 " * count, "answer": 1} for count in (8, 9))]
    (tmp_path / "d.json").write_text(json.dumps(rows))
    table = read(tmp_path / "d.json", limit=6)
    assert (len(table), list(table[1].tokens)) == (3, EXPECTED[1][0])
    with pytest.raises(BadPrompt) as bad:
        table[2]
    assert (bad.value.reason, bad.value.prompt.row) == ("prompt_too_long", 2)


def nested(depth):
    return '{"question": "w1", "answer": ' + "[" * depth + "1" + "]" * depth + "}"


BAD_FILES = [
    ("d.jsonl", "", "has no rows"),
    ("d.jsonl", LINES + "{oops\n", "line 4 is not JSON"),
    ("d.jsonl", LINES + "[1]\n", "line 4 must be a JSON object"),
    ("d.jsonl", LINES + '{"question": "w1"}\n', "line 4: answer is missing"),
    ("d.jsonl", LINES + '{"question": "w1", "answer": NaN}\n', "line 4: answer is missing"),
    ("d.jsonl", LINES + '{"question": " ", "answer": 1}\n', "line 4: question is missing"),
    ("d.jsonl", LINES + '{"question": 5, "answer": 1}\n', "line 4: question must be text"),
    ("d.jsonl", '{"question": "\\ud83d", "answer": 1}', "line 1 has half of a surrogate pair"),
    ("d.jsonl", '{"text": "w1", "answer": 1}', "Set data.prompt_key"),
    ("d.jsonl", '{"prompt": "a", "question": "b"}', "one of prompt, question"),
    ("d.jsonl", '{"prompt": "[{\\"role\\": 1", "answer": 1}', "starts like a chat"),
    ("d.jsonl", '{"messages": [{"role": "assistant", "content": "4"}], "answer": 4}', "reply"),
    ("d.jsonl", nested(MAX_DEPTH), "line 1 is nested more than 32 deep"),
    ("d.jsonl", nested(10**5), "line 1 is nested more than 32 deep"),
    ("d.jsonl", LINES + " " * (MAX_ROW_BYTES + 1), "line 4 is over 16 MiB"),
    ("d.csv", "question,answer\nw1, w2,3\n", "line 2 has a cell under no heading"),
    ("d.csv", 'question,answer\nw1,1\n"w2,3\nw3,4\n', "line 3 has a quote"),
    ("d.csv", "question,answer,answer\nw1,1,2\n", "has the column answer twice"),
    ("d.csv", "question,answer\nw1,1\ncafé,2\n", "line 3 is not UTF-8"),
    ("d.csv", "question;answer\nw1;1\nw2;2,5\n", "line 3: in a file with semicolons, 2,5"),
    ("d.csv", "question,answer\nw1,1\nTotal,1\n", "line 3 looks like a spreadsheet's row"),
    ("d.csv", "question,topic,answer\nw1,a,1\nSum:,,1\n", "line 3 looks like a spreadsheet's row"),
    ("d.csv", "question,answer\nw1,1\nTotal,12 USD\n", "line 3 looks like a spreadsheet's row"),
    ("d.parquet", LINES, "Cannot read"),
    ("d.txt", LINES, "must end in one of"),
]


@pytest.mark.parametrize(("name", "text", "message"), BAD_FILES, ids=lambda value: value[:30])
def test_a_bad_file(read, tmp_path, name, text, message):
    (tmp_path / name).write_text(text, "latin-1")
    with pytest.raises(ConfigError, match=message):
        read(tmp_path / name)


def test_nesting_up_to_the_limit_is_read(read, tmp_path):
    (tmp_path / "d.jsonl").write_text(nested(MAX_DEPTH - 1))
    assert len(read(tmp_path / "d.jsonl")) == 1


def test_each_epoch_is_its_own_seeded_shuffle():
    def epoch(number, seed):
        drawn = [Mixture([10], [None], seed).draw(10 * number + place) for place in range(10)]
        assert {epoch for _, epoch, _ in drawn} == {number}
        return [place for *_, place in drawn]

    assert sorted(epoch(1, seed=0)) == list(range(10))
    assert epoch(0, seed=0) == epoch(0, seed=0)
    assert epoch(1, seed=0) != epoch(0, seed=0) != epoch(0, seed=1)


@pytest.mark.parametrize(("weights", "counts"), [([None, None], [30, 90]), ([3, None], [90, 30])])
def test_sources_mix_by_size_or_weight_and_each_has_whole_epochs(weights, counts):
    mixture = Mixture([5, 15], weights, seed=0)
    drawn = [mixture.draw(count) for count in range(120)]
    assert Counter(source for source, *_ in drawn) == dict(enumerate(counts))
    assert len(set(drawn)) == 120
    assert Counter(draw[:2] for draw in drawn) == {
        (source, epoch): size
        for source, size in enumerate([5, 15])
        for epoch in range(counts[source] // size)
    }
    assert {source for source, *_ in drawn[:4]} == {0, 1}


def test_arithmetic_holds_its_evaluation_out_in_both_orders():
    def pairs(held_out):
        return {frozenset(row["prompt"].rstrip("?").split()) for row in arithmetic.rows(held_out)}

    assert len(pairs(True)) > 60
    assert not pairs(True) & pairs(False)
