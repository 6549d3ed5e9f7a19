"""A folder that format 1 wrote. It must open in every release, so it is never regenerated."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

import asyncrl
from asyncrl import ConfigError, load_config
from asyncrl.launch.preflight import preflight
from tests.conftest import assert_sound
from tests.support import reference
from tests.support.audit import read_samples

STORED = Path(__file__).parent / "stored" / "format-1"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A run at PP2 that was stopped mid-response, beside its model, data and reward."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    # Checking Megatron's options takes seconds, so only the test that trains keeps them.
    return lambda *overrides: load_config(
        "run/config.yaml", ["learner.megatron_args={}", *overrides]
    )


@pytest.mark.slow
def test_it_resumes_whole(stored):
    step = preflight(stored()).resume_step
    before = read_samples(Path("run"))
    changes = [f"run.steps={step + 4}", "learner.pipeline_parallel=1"]
    folder = asyncrl.train(load_config("run/config.yaml", changes))
    assert_sound(folder)
    samples = read_samples(folder)
    assert samples[: len(before)] == before
    unbroken, _ = reference.replay("model", samples, eps=1e-5)
    final = reference.load(folder / "model")
    assert (
        reference.largest_difference(final.named_parameters(), unbroken.named_parameters()) < 1e-5
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("batch.prompts=3", "batch.prompts was 2 and is now 3"),
        ("batch.samples_per_prompt=2", "batch.samples_per_prompt was 4"),
        ("run.seed=1", "run.seed was 0"),
        ("run.steps=1", "it has taken on prompts for"),
        ("data.max_prompt_tokens=6", "other prompts or answers"),
        ("model.overrides.rope_theta=5", "another shape"),
    ],
)
def test_what_cannot_change_is_named(stored, override, message):
    with pytest.raises(ConfigError, match=message):
        preflight(stored(override))


@pytest.mark.parametrize("part", ["queue.msgpack", "learner/.metadata"])
def test_a_damaged_checkpoint_never_means_starting_over(stored, part):
    (max(Path("run/checkpoints").iterdir()) / part).unlink()
    with pytest.raises(ConfigError, match="is damaged"):
        preflight(stored())


def test_a_newer_format_is_refused(stored):
    Path("run/run.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ConfigError, match="has format 2"):
        preflight(stored())


def test_format_1_knows_no_templates_and_gains_them_at_its_next_start(stored):
    checked = preflight(stored("data.prompt_template={{ content }} 1"))
    assert checked.resume_step == 3
    checked.folder.mark(checked.identity)
    assert "data.prompt_template" in refusal_of(stored("data.prompt_template={{ content }} 2"))


TOOL = 'def add(a: int) -> int:\n    """{}"""\n    return {}\n'
DATED = "{% set today = strftime_now('%f') %}"


@pytest.fixture
def templated(stored):
    """The stored run, as if it had been started with every setting that shapes a prompt."""
    rows = [json.loads(line) for line in Path("data.jsonl").read_text().splitlines()]
    rows = [json.dumps(row | {"hint": "h1", "note": "n1"}) + "\n" for row in rows]
    Path("data.jsonl").write_text("".join(rows))
    Path("tools.py").write_text(TOOL.format("Add one.", "a + 1"))
    template = Path("model/chat_template.jinja")
    template.write_text(DATED + "{{ today }}" + template.read_text())
    settings = ["data.prompt_template={{ content }} {{ hint }}", "env.tools=[tools.py:add]"]
    checked = preflight(stored(*settings))
    checked.folder.mark(checked.identity)
    return lambda *overrides: stored(*settings, *overrides)


def refusal_of(config):
    try:
        preflight(config)
    except ConfigError as error:
        return str(error)
    return "accepted"


@contextmanager
def edited(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))
    yield
    Path(file).write_text(text)


def test_whatever_changes_the_prompts_is_named(templated):
    for override in [
        "data.prompt_template={{ hint }} {{ content }}",
        "data.prompt_template=null",
        "data.system_prompt=1",
        "data.chat_template={% for m in messages %}{{ m.content }}{% endfor %}",
        "data.chat_template_args={enable_thinking: false}",
        "env.tools=[]",
    ]:
        assert f": {override.partition('=')[0]} " in refusal_of(templated(override))
    vocabulary = json.loads(Path("model/tokenizer.json").read_text())["model"]["vocab"]
    for file, old, new, name in [
        ("data.jsonl", "h1", "h2", "columns that data.prompt_template reads"),
        ("tools.py", "Add one.", "Add two.", "env.tools"),
        ("model/chat_template.jinja", "{{ today }}", "", "the model's own"),
        ("model/tokenizer.json", f"{json.dumps(list(vocabulary)[-1])}:", '"new":', "tokenizer"),
    ]:
        with edited(file, old, new):
            assert name in refusal_of(templated())


def test_the_same_prompts_in_another_form_resume(templated):
    Path("prompt.jinja").write_bytes(b"{{ content }} {{ hint }}\r\n")
    Path("tools.py").write_text(TOOL.format("Add one.", "1 + a"))
    Path("other.jsonl").write_text(Path("data.jsonl").read_text().replace("n1", "n2"))
    Path("model").rename("moved")
    Path("moved/chat_template.jinja").rename("chat.jinja")
    Path("moved/tokenizer.json").write_text(
        json.dumps(json.loads(Path("moved/tokenizer.json").read_text()), sort_keys=True)
    )
    files = ["data.prompt_template=prompt.jinja", "data.chat_template=chat.jinja"]
    assert refusal_of(templated(*files, "data.train=other.jsonl", "model.path=moved")) == "accepted"
