"""Supervised training's data, settings and queue. No test here starts a process."""

import json
from types import SimpleNamespace

import pytest
import yaml

from asyncrl import ConfigError
from asyncrl.config.load import load_for
from asyncrl.config.schema import Mode
from asyncrl.config.task import DataSettings
from asyncrl.launch.preflight import preflight
from asyncrl.launch.preflight.supervised import unused_settings
from asyncrl.queue import output
from asyncrl.queue.core import QueueCore
from asyncrl.queue.prompts import DataWorkload
from asyncrl.queue.state import QueueState
from asyncrl.records import checkpoints
from asyncrl.records.folder import RunFolder
from asyncrl.run import lay_out
from asyncrl.tasks.data import prepare
from asyncrl.tasks.data.dialogues import ChatDialogue
from asyncrl.tasks.data.loss_masks import LossMasker
from asyncrl.tasks.data.render import load_renderer
from asyncrl.wire import messages as m
from tests.support.chats import IDS, TEMPLATE, chat, random_chats, table_of, write_rows
from tests.support.tiny import make_model

pytestmark = pytest.mark.slow

WORD_OF = {number: word for word, number in IDS.items()}
# Like Qwen3's template, this one keeps the thinking only in the last turn.
THINKING = TEMPLATE.replace(
    "<bot> {{ m.content }}", "<bot> {{ m.reasoning_content if loop.last }} {{ m.content }}"
)
CALLING = TEMPLATE.replace(
    "{{ m.content }} <eos>",
    "{% for x in m.tool_calls or [] %}{{ x.function.name }} {{ x.function.arguments.a }} "
    "{% endfor %}{{ m.content }} <eos>",
)
CALL = {"type": "function", "function": {"name": "w7", "arguments": '{"a": "w8"}'}}
WITH_A_CALL = [
    *chat("w1"),
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "w9"},
    {"role": "assistant", "content": "w2"},
]
THOUGHT = [x | {"reasoning_content": "w9"} for x in chat("w1", "w2", "w3", "w4")]
ONE_TURN = "<user> w1 <pad> <bot> *w2 *w3 *<eos>"
TWO_TURNS = "<user> w1 <pad> <bot> *w2 *<eos> <pad> <user> w3 <pad> <bot> *w4 *<eos>"
LAST_TURN = TWO_TURNS.replace("*w2 *<eos>", "w2 <eos>")
SHAREGPT = [{"from": ("human", "gpt")[at % 2], "value": f"w{at + 1}"} for at in range(4)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("sft") / "model", max_position_embeddings=64)


def spelt(prompt, response):
    """Write each sequence's words, with a star before those that have a loss."""
    return [
        " ".join(
            [WORD_OF[x] for x in each.prompt_in(prompt)]
            + [
                "*" * int(own) + WORD_OF[x]
                for x, own in zip(each.tokens, each.loss_mask, strict=True)
            ]
        )
        for each in response.sequences
    ]


LAYOUTS = {
    "chat": ({"messages": chat("w1", "w2", "w3", "w4", "w5")}, [], [TWO_TURNS]),
    "chat beside its prompt": ({"prompt": "w1", "messages": chat("w1", "w2 w3")}, [], [ONE_TURN]),
    "chat as the prompt": ({"prompt": chat("w1", "w2", "w3", "w4")}, [], [TWO_TURNS]),
    "sharegpt": ({"conversations": SHAREGPT}, [], [TWO_TURNS]),
    "sharegpt as text": ({"conversations": json.dumps(SHAREGPT)}, [], [TWO_TURNS]),
    "sharegpt's weight": (
        {
            "conversations": [
                x | {"weight": y} for x, y in zip(SHAREGPT, [None, 0.0, 0, 1.0], strict=True)
            ]
        },
        [],
        [LAST_TURN],
    ),
    "gsm8k": ({"question": "w1", "answer": "w2 w3"}, [], [ONE_TURN]),
    "solution first": ({"problem": "w1", "solution": "w2 w3", "answer": "w3"}, [], [ONE_TURN]),
    "alpaca": ({"instruction": "w1", "input": "", "output": "w2 w3"}, [], [ONE_TURN]),
    "nested": (
        {"extra_info": {"question": "w1", "answer": "w2 w3"}},
        ["data.prompt_key=extra_info.question", "data.answer_key=extra_info.answer"],
        [ONE_TURN],
    ),
    "completion": (
        {"prompt": chat("w1", "w2", "w3"), "completion": chat("", "w4")[1:]},
        [],
        [LAST_TURN],
    ),
    "weight": (
        {
            "messages": [
                x | {"weight": int(at > 1)} for at, x in enumerate(chat(*["w1", "w2", "w3", "w4"]))
            ]
        },
        [],
        [LAST_TURN],
    ),
    "templates": (
        {"prompt": "w1", "response": "w2", "hint": "w6"},
        ["data.system_prompt=w5", "data.prompt_template={{ content }} {{ hint }}"],
        ["<user> w5 <pad> <user> w1 w6 <pad> <bot> *w2 *<eos>"],
    ),
    "base model": (
        {"prompt": "w1", "completion": "w2 w3"},
        ["data.chat_template=none"],
        ["w1 *w2 *w3 *<eos>"],
    ),
    "templated already": ({"prompt": "<user> w1 <pad> <bot>", "response": "w2 w3"}, [], [ONE_TURN]),
    "ended already": (
        {"prompt": "<user> w1 <pad> <bot>", "response": "w2 w3 <eos>\n"},
        [],
        [ONE_TURN],
    ),
    "tools": (
        {"messages": WITH_A_CALL},
        [f"data.chat_template={CALLING}"],
        ["<user> w1 <pad> <bot> *w7 *w8 *<eos> <pad> <user> w9 <pad> <bot> *w2 *<eos>"],
    ),
    "rewritten turns": (
        {"messages": THOUGHT},
        [f"data.chat_template={THINKING}"],
        ["<user> w1 <pad> <bot> *w9 *w2 *<eos>", LAST_TURN.replace("*w4", "*w9 *w4")],
    ),
    "ended by the next turn": (
        {"messages": chat("w1", "w2", "w3", "w4")},
        [
            f"data.chat_template={TEMPLATE.replace('<eos> <pad> ', '')}",
            "model.overrides.eos_token_id=[1,3]",
        ],
        ["<user> w1 <pad> <bot> *w2 *<user> w3 <pad> <bot> *w4 *<user>"],
    ),
}


@pytest.mark.parametrize(("row", "settings", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_only_the_assistants_tokens_have_a_loss(model, tmp_path, row, settings, expected):
    table, _ = table_of(model, write_rows(tmp_path / "d.jsonl", [row]), *settings)
    assert spelt(*table[0]) == expected


PICTURED = [{"role": "user", "content": [{"type": "image"}]}, *chat("", "w2")[1:]]
REFUSED = {
    "line 1.* has 77 tokens": ({"prompt": "w1", "response": "w2 " * 72}, []),
    "skips all 1 rows": ({"prompt": "w1", "response": "w2"}, ["data.max_row_tokens=3"]),
    "A row needs a chat, or a prompt and a response": ({"text": "w1 w2"}, []),
    "found no response": ({"prompt": "w1", "reward_model": {"ground_truth": "w2"}}, []),
    "No row of .* has an assistant's turn": ({"messages": chat("w1")}, []),
    "column images has images": ({"prompt": "w1", "response": "w2", "images": ["a.png"]}, []),
    "Supervised training takes no images": ({"messages": PICTURED}, []),
    "leaves out some of the tool_calls": ({"messages": WITH_A_CALL}, []),
    "leaves out some of the reasoning_content": ({"messages": THOUGHT}, []),
    "leaves out some of the content of the system": (
        {"messages": [{"role": "system", "content": "w5"}, *chat("w1", "w2")]},
        ["data.chat_template=" + TEMPLATE.replace("{% else %}", "{% elif m.role == 'user' %}")],
    ),
    "there is no chat template": ({"messages": chat("w1", "w2")}, ["data.chat_template=none"]),
    "prompts a turn with": (
        {"messages": chat("w1", "w2")},
        [f"data.chat_template={TEMPLATE.replace('%}<bot> {% endif', '%}<bot> w9 {% endif')}"],
    ),
}


@pytest.mark.parametrize("error", REFUSED)
def test_a_row_that_cannot_be_learnt_as_it_is_is_refused(model, tmp_path, error):
    row, settings = REFUSED[error]
    with pytest.raises(ConfigError, match=error):
        table_of(model, write_rows(tmp_path / "d.jsonl", [row]), *settings)


def test_the_ids_are_those_of_a_real_chat_template(smollm2):
    renderer = load_renderer(smollm2, DataSettings(train="x"), [])
    tokenizer, messages = renderer.tokenizer, chat("2 + 2?", "It is 4.\n#### 4", "Café?", "Sí ☕")
    (sequence,) = LossMasker(renderer, [2]).sequences_of(ChatDialogue(messages, [], [1, 3]))
    assert sequence.tokens == tokenizer.apply_chat_template(messages)["input_ids"][:-1]
    trained = [tokenizer.decode(sequence.tokens[start:end]) for start, end in sequence.trained]
    assert trained == ["It is 4.\n#### 4<|im_end|>", "Sí ☕<|im_end|>"]


def test_check_shows_the_loss_and_names_what_is_skipped_or_unused(model, tmp_path, cli):
    rows = [chat("w1", "w2 " * 20), chat("w1"), chat("w1", "w2 w3")]
    source = {"path": str(write_rows(tmp_path / "d.jsonl", [{"messages": x} for x in rows]))}
    source["reward"] = {"fn": "gone.py:f"}
    settings = {
        "model": {"path": str(model)},
        "data": {"train": [source], "chat_template": TEMPLATE, "max_row_tokens": 20},
        "reward": {"fn": "gone.py:f"},
        "rollout": {"max_new_tokens": 2, "engine": "sglang", "replicas": 1},
        "algo": {"loss": "dpo", "teacher": "gone"},  # An RL run would refuse these together.
        "eval": {"target": 0.5},
    }
    (tmp_path / "rl.yaml").write_text(yaml.safe_dump(settings))
    code, out, _ = cli("check", "--sft", "rl.yaml")
    assert code == 0
    assert "1 rows of messages from" in out and "1 skipped as too long" in out
    assert "turn are skipped: 1 of" in out and "line 2" in out
    assert "| <user> w1 <pad> <bot>\n         + w2 w3 <eos>\n" in out
    assert (
        "settings: algo.loss, algo.teacher, eval.target, reward.fn, rollout.engine, "
        "rollout.max_new_tokens, data.train.0.reward.\n"
    ) in out
    report = json.loads(cli("check", "--sft", "rl.yaml", "--json")[1])
    assert report["first_sequences"][0][1] == {"text": "w2 w3 <eos>", "loss": True}

    layout = ["learner.data_parallel=2", "rollout.replicas=6", "run.dir=run"]
    code, script, errors = cli("slurm", "--sft", "rl.yaml", *layout)
    assert code == 0 and "--gpus-per-node=2\n" in script and "slurm-task sft " in script
    assert "rollout." not in script and "gone" not in script and "rollout.replicas" in errors


def test_a_history_column_is_reported(model, tmp_path):
    row = {"instruction": "w1", "output": "w2", "history": [["w3", "w4"]]}
    _, (warning,) = table_of(model, write_rows(tmp_path / "d.jsonl", [row]))
    assert "the column history would not reach the model" in warning


def test_an_unusual_role_is_reported(model, tmp_path):
    row = {"conversations": [*SHAREGPT[:3], {"from": "bot", "value": "w4"}]}
    _, (warning,) = table_of(model, write_rows(tmp_path / "d.jsonl", [row]))
    assert "line 1: a message has the unusual role 'bot'" in warning


def test_memory_is_estimated_for_the_rows_that_are_not_measured(model, tmp_path, monkeypatch):
    monkeypatch.setitem(prepare.TOKENISED_CHARACTERS, "small", 0)
    rows = [{"prompt": "w1", "response": "w2 " * words} for words in (1, 15, 30)]
    data = {"train": str(write_rows(tmp_path / "d.jsonl", rows)), "max_row_tokens": 20}
    settings = {"model": {"path": str(model)}, "data": data | {"chat_template": TEMPLATE}}
    checked = preflight(load_for(Mode.SUPERVISED, settings, [f"run.dir={tmp_path / 'run'}"]))
    assert (checked.train[0].untokenised, checked.model.longest_prompt) == (1, 20)


def test_the_quickstarts_settings_are_not_named_as_the_users():
    config = load_for(Mode.SUPERVISED, None, ["data.train=d.jsonl", "rollout.temperature=0.8"])
    assert unused_settings(config) == [
        "Supervised training does not use these settings: rollout.temperature."
    ]


def test_the_folder_of_an_rl_run_is_refused(tmp_path, cli):
    folder = RunFolder(tmp_path / "run")
    checkpoints.path_of(folder, 3).mkdir(parents=True)
    folder.mark({})
    code, _, errors = cli("sft", "run.dir=run")
    assert code == 2 and "holds an RL run. To go on with it, use: asyncrl train " in errors


def test_steps_of_512_rows_go_through_the_queue(model, tmp_path, monkeypatch):
    """Most rows are tokenised as they are drawn, and one of those turns out to be too long."""
    monkeypatch.setitem(prepare.TOKENISED_CHARACTERS, "small", 5000)
    rows = [*random_chats(700), {"messages": chat("w1", "a " * 60)}]
    rows += [{"messages": chat("w1", "b" * 500)}] * 10

    settings = [f"model.path={model}", f"data.train={write_rows(tmp_path / 'd.jsonl', rows)}"]
    settings += [f"data.chat_template={TEMPLATE}", f"run.dir={tmp_path / 'run'}"]
    checked = preflight(
        load_for(Mode.SUPERVISED, {}, [*settings, "batch.prompts=512", "run.steps=2"])
    )
    checked.folder.root.mkdir()
    lay_out(checked)
    role = SimpleNamespace(config=checked.config, folder=checked.folder, spec=checked)
    core = QueueCore(checked.config, QueueState(), DataWorkload(role), [], set(), str)
    received, groups, records = [(b"learner", m.LearnerHello())], [], []
    for now in range(100):
        result = core.advance(received, now)
        new = [message.group for _, message in result.messages if isinstance(message, m.Train)]
        step = core.scheduler.state.step
        assert all(set(x.trajectories[0].versions) == {step - 1} for x in new)
        groups, records, received = groups + new, records + result.records, []
        if new and len(groups) == 512 * step:
            received = [(b"learner", m.StepDone(step, False, {"loss": 1.0, "mismatch/kl": 9.0}))]
    aside = [x.finished for x in records if isinstance(x, output.GroupSetAside)]
    assert {(x.group.prompt.row, x.reason) for x in aside} == {(700, "prompt_too_long")}
    assert sorted(x.prompt.row for x in groups if x.epoch == 0) == [*range(700), *range(701, 711)]
    closed = [x for x in records if isinstance(x, output.StepClosed)]
    assert [(len(x.groups), x.row["epoch"]) for x in closed] == [(512, 0), (512, 1)]
    assert not [key for key in closed[0].row if key.startswith(("lag", "mismatch", "reward"))]
    assert core.scheduler.counts()["admitted"] == 1024 + len(aside)
