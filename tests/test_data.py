import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from asyncrl import ConfigError, load_config
from asyncrl.data import arithmetic
from asyncrl.data.prepare import prepare
from asyncrl.data.table import PromptTable, write_table

LINES = '{"question": "w1 w2", "answer": "007"}\n\n{"question": "w3", "answer": 4}\n'


@pytest.fixture(scope="module")
def read(task, task_folder):
    tokenizer = AutoTokenizer.from_pretrained(task_folder / "model")

    def read(path, *overrides):
        return prepare(str(path), load_config(None, overrides), tokenizer)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_jsonl(read, tmp_path, encoding, newline):
    (tmp_path / "d.jsonl").write_text(LINES, encoding, newline=newline)
    rows = read(tmp_path / "d.jsonl").table.to_pylist()
    assert [row["row"] for row in rows] == [0, 1]
    assert [row["tokens"] for row in rows] == [[3, 6, 7, 0, 4], [3, 8, 0, 4]]
    assert [json.loads(row["reference"])["ground_truth"] for row in rows] == ["007", 4]


def test_parquet_in_the_layout_of_verl(read, tmp_path):
    row = {
        "data_source": "sums",
        "prompt": [{"role": "user", "content": "w1 w2"}],
        "reward_model": {"style": "rule", "ground_truth": "3"},
        "extra_info": {"index": 9},
    }
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "d.parquet")
    (record,) = read(tmp_path / "d.parquet").table.to_pylist()
    assert record["tokens"] == [3, 6, 7, 0, 4]
    reference = {"data_source": "sums", "ground_truth": "3", "extra_info": {"index": 9}}
    assert json.loads(record["reference"]) == reference


def test_a_skipped_row_keeps_the_others_numbers(read, tmp_path):
    (tmp_path / "d.jsonl").write_text(LINES)
    prepared = read(tmp_path / "d.jsonl", "data.max_prompt_tokens=4")
    assert (prepared.table["row"].to_pylist(), prepared.skipped) == ([1], 1)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("d.jsonl", "", "has no rows"),
        ("d.jsonl", LINES + "{oops\n", "line 4 is not JSON"),
        ("d.jsonl", LINES + "[1]\n", "line 4 must be a JSON object"),
        ("d.jsonl", LINES + '{"question": "w1"}\n', "line 4: answer is missing"),
        ("d.jsonl", LINES + '{"question": " ", "answer": 1}\n', "line 4: question is missing"),
        ("d.jsonl", LINES + '{"question": 5, "answer": 1}\n', "line 4: question must be text"),
        ("d.jsonl", '{"question": "\\ud83d", "answer": 1}', "cannot be turned into a prompt"),
        ("d.jsonl", '{"text": "w1", "answer": 1}', "Set data.prompt_key"),
        ("d.jsonl", '{"prompt": "a", "question": "b"}', "one of prompt, question"),
        ("d.parquet", LINES, "Cannot read"),
        ("d.txt", LINES, "must be .jsonl or .parquet"),
    ],
)
def test_a_bad_file(read, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=message):
        read(tmp_path / name)


def test_each_epoch_is_its_own_seeded_shuffle(read, task_folder, tmp_path):
    write_table(read(task_folder / "data.jsonl").table, tmp_path / "t.arrow")
    table = PromptTable("source", Path(tmp_path / "t.arrow"))

    def epoch(number, seed):
        drawn = [table.draw(10 * number + place, seed) for place in range(10)]
        assert {epoch for epoch, _ in drawn} == {number}
        return [prompt.row for _, prompt in drawn]

    assert sorted(epoch(1, seed=0)) == list(range(10))
    assert epoch(0, seed=0) == epoch(0, seed=0)
    assert epoch(1, seed=0) != epoch(0, seed=0) != epoch(0, seed=1)


def test_arithmetic_holds_its_evaluation_out_in_both_orders():
    def pairs(held_out):
        return {frozenset(row["prompt"].rstrip("?").split()) for row in arithmetic.rows(held_out)}

    assert len(pairs(True)) > 60
    assert not pairs(True) & pairs(False)
