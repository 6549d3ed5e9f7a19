"""These tests read, refuse, freeze and document settings."""

import copy
import json
import re
from pathlib import Path

import pytest

from asyncrl import ConfigError, load_config
from asyncrl.config import dump_config
from asyncrl.config.schema import Mode, all_settings
from asyncrl.launch.preflight import preflight
from scripts.settings_page import ENTRIES, SECTIONS, page

ROOT = Path(__file__).parents[1]
MINIMAL = "model:\n  path: m\ndata:\n  train: d.jsonl\nlearner:\n  lr: 3e-6  # größe\n"


def test_overrides_apply_to_the_quickstart():
    overrides = ["run.dir=007", "learner.megatron_args.adam_eps=1e-6", "learner.betas=[0.5, 0.6]"]
    config = load_config(None, overrides)
    assert config.data.train == "arithmetic"
    assert config.run.dir == "007"
    assert config.learner.megatron_args == {"adam_eps": 1e-6}
    assert config.learner.betas == (0.5, 0.6)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_does_not_inherit_from_the_quickstart(tmp_path, encoding):
    (tmp_path / "c.yaml").write_text(MINIMAL + "rollout:\n", encoding, newline="\r\n")
    config = load_config(tmp_path / "c.yaml")
    assert (config.learner.lr, config.rollout.max_new_tokens) == (3e-6, 512)


def test_a_dumped_config_reads_back_the_same(tmp_path):
    config = load_config(None, ["run.dir=1e5", "data.prompt_key=no", "learner.lr=1e-7"])
    (tmp_path / "c.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "c.yaml") == config


# Each is a value as a user writes it, what it is read as, and how `dump_config` writes that.
READINGS = [
    ("yes", True, "true"),
    ("no", False, "false"),
    ("on", True, "true"),
    ("OFF", False, "false"),
    ("'no'", "no", "'no'"),
    ("y", "y", "y"),
    ("n", "n", "n"),
    ("~", None, "null"),
    ("010", 8, "8"),
    ("'010'", "010", "'010'"),
    ("08", "08", "08"),
    ("0o10", "0o10", "0o10"),
    ("0x10", 16, "16"),
    ("1_000", 1000, "1000"),
    ("1e-5", 0.00001, "1.0e-05"),
    ("1E5", 100000.0, "100000.0"),
    ("'1e5'", "1e5", "'1e5'"),
    ("4:00:00", "4:00:00", "'4:00:00'"),
    ("30:00", "30:00", "'30:00'"),
    ("'2024-01-02'", "2024-01-02", "'2024-01-02'"),
    ("größe", "größe", "größe"),
]


@pytest.mark.parametrize(("text", "value", "written"), READINGS)
def test_how_a_value_in_a_free_mapping_is_read_and_written(tmp_path, text, value, written):
    file = tmp_path / "c.yaml"
    file.write_text(MINIMAL + f"reward:\n  args:\n    n: {text}\n", "utf-8")
    config = load_config(file)
    overridden = load_config(file, [f"data.chat_template_args.n={text}"])
    for mapping in (config.reward.args, overridden.data.chat_template_args):
        assert json.dumps(mapping) == json.dumps({"n": value})  # as JSON, since True == 1 == 1.0
    assert f"  args:\n    n: {written}\n" in dump_config(config)


def test_a_time_limit_and_merge_keys_are_read_as_written(tmp_path):
    environments = "  queue_env: &all {A: 1, B: 2}\n  learner_env: {<<: *all, B: 3}\n"
    text = MINIMAL + "slurm:\n  time: 12:30:00\ncluster:\n" + environments
    (tmp_path / "c.yaml").write_text(text, "utf-8")
    config = load_config(tmp_path / "c.yaml")
    assert (config.slurm.time, config.cluster.learner_env) == ("12:30:00", {"A": 1, "B": 3})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("staleness.maxlag=2", "Did you mean staleness.max_lag"),
        ("lerner.lr=2", "Did you mean learner.lr"),
        ("max_lag=2", "Did you mean staleness.max_lag"),
        ("run.steps=0", "run.steps: Input should be greater than or equal to 1"),
        ("run.steps=many", "run.steps: Input should be a valid integer"),
        ("run.steps=true", "run.steps"),
        ("learner.lr=.nan", "learner.lr: Input should be a finite number"),
        ("rollout.engine=vllm", "'embedded' or 'sglang'"),
        ("rollout.top_p=0.8", "biases the importance ratio"),
        ("rollout.top_k=50", "biases the importance ratio"),
        ("rollout.temperature=0", "rollout.temperature"),
        ("staleness.publish_every=4", "needs max_lag >= 3"),
        ("run=5", "run is a section"),
        ("run.steps.x=5", "Cannot set run.steps.x"),
        ("learner.betas=[", "not valid YAML"),
        ("steps", "section.key=value"),
    ],
)
def test_a_bad_override(override, message):
    with pytest.raises(ConfigError, match=message):
        load_config(None, [override])


def test_an_override_that_only_looks_like_a_date():
    with pytest.raises(ConfigError, match="Cannot read the value of"):
        load_config(None, ["reward.args.day=2024-13-45"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("run:\n  steps: 3\n", "model.path must be set.\ndata.train must be set."),
        (MINIMAL + "model:\n  path: n\n", "model is set twice"),
        (MINIMAL + "run.steps: 3\n", "nested under its section"),
        (MINIMAL + "run: {<<: {seed: 1}, steps: 2, steps: 3}\n", "steps is set twice"),
        (MINIMAL + "run: {steps: on}\n", "run.steps: this setting cannot be true or false"),
        (MINIMAL + "reward: {args: {day: 2024-01-02}}\n", r"reward.args.day: .*date\(2024, 1, 2"),
        (MINIMAL + "reward: {args: {day: 2024-13-45}}\n", "is not valid YAML: month must be"),
        ("- a\n", "sections of settings"),
        ("a: [\n", "not valid YAML"),
    ],
)
def test_a_bad_file(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_config(tmp_path / "c.yaml")


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_the_shipped_configs_load(path):
    assert load_config(path).model.path


def test_the_reference_page_is_current():
    assert len(all_settings()) < 165
    assert (ROOT / "docs/settings.md").read_text() == page(), "run scripts/settings_page.py"


@pytest.mark.parametrize(
    "cells",
    [
        "| `run.steps` | `100` | steps |",
        "| `model.path` | required | name or path |",
        "| `staleness.overdue` | `wait` | `wait`, `split`, `drop`, `allow` |",
        "| `staleness.lead` | `auto` | steps, or `auto` |",
        "| `learner.lr` | `1e-6` | number |",
        "| `log.tensorboard` | `false` | `true`, `false` |",
        "| `batch` | `response` | `response`, `group` |",
        "| `algo.preset` | unset | `grpo`, `dapo`, `dr_grpo`, `gspo`, `cispo` |",
        "| `algo.aggregation` | unset | `token_mean`, `sequence_mean`, `constant` |",
    ],
)
def test_the_reference_page_has_these_cells(cells):
    assert f"\n{cells} " in (ROOT / "docs/settings.md").read_text()


def test_the_reference_page_shows_no_python():
    text = (ROOT / "docs/settings.md").read_text()
    assert re.findall(r"typing\.|Literal|<class|\| +\|", text) == []


def test_every_description_is_in_sentences_and_explains_an_unset_value():
    fields = all_settings()
    for setting, (entry, _) in ENTRIES.items():
        fields |= {f"{setting}: {key}": field for key, field in entry.model_fields.items()}
    for name, field in fields.items():
        assert re.fullmatch(r"[A-Z`][^|]+\.", field.description), name
        if field.default is None:
            assert re.search(r"unset|If n\w+ .* is set", field.description), name


def test_the_reference_page_names_only_settings_that_exist():
    sections = "|".join(SECTIONS)
    named = set(re.findall(rf"`((?:{sections})\.\w+)", page()))
    assert named == set(all_settings())


def test_the_examples_on_the_reference_page_load(tmp_path):
    whole, on_a_base, *lists = re.findall(r"```yaml\n(.*?)```", page(), re.DOTALL)
    (tmp_path / "my.yaml").write_text(whole)
    (tmp_path / "looser.yaml").write_text(on_a_base)
    config = load_config(tmp_path / "looser.yaml")
    assert (config.run.steps, config.staleness.max_lag) == (200, 16)
    for setting, example in zip(ENTRIES, lists, strict=True):
        (tmp_path / "list.yaml").write_text(f"base: my.yaml\n{example}")
        assert len(load_config(tmp_path / "list.yaml").value_of(setting)) == 2


ASSIGNMENTS = [
    (lambda config: config, "lora", None),
    (lambda config: config.learner, "lr", 0.5),
    (lambda config: config.reward.fn[0], "weight", 2.0),
]


@pytest.fixture(scope="module")
def given_and_checked(task, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen") / "run"
    given = load_config(None, [*task, f"run.dir={folder}", "reward.fn=[exact, format]"])
    return given, preflight(given, purpose="check").config


@pytest.mark.parametrize(("section_of", "name", "value"), ASSIGNMENTS)
def test_checked_settings_are_frozen(given_and_checked, section_of, name, value):
    section = section_of(given_and_checked[1])
    with pytest.raises(AttributeError, match=f"Cannot set {name}: the settings are frozen"):
        setattr(section, name, value)
    assert getattr(section, name) != value


@pytest.mark.parametrize(("section_of", "name", "value"), ASSIGNMENTS)
def test_loaded_settings_and_deep_copies_can_be_assigned(
    given_and_checked, section_of, name, value
):
    given, checked = given_and_checked
    for config in (given, checked.model_copy(deep=True), copy.deepcopy(checked)):
        section = section_of(config)
        before = getattr(section, name)
        setattr(section, name, value)
        assert getattr(section, name) == value != getattr(section_of(checked), name)
        setattr(section, name, before)


def test_an_evaluation_has_no_learner_ranks():
    config = load_config(None, ["learner.tensor_parallel=2", "learner.data_parallel=3"])
    assert config.in_mode(Mode.EVALUATE).learner_ranks == 0
    assert (config.mode, config.learner_ranks) == (Mode.TRAIN, 6)


def test_a_config_goes_on_top_of_its_base(tmp_path):
    (tmp_path / "shared").mkdir()
    first = "model: {path: m}\ndata: {train: [a, b]}\nlearner: {lr: 1, megatron_args: {x: 1}}"
    (tmp_path / "shared/first.yaml").write_text(first, encoding="utf-16")
    second = "base: first.yaml\nlearner: {megatron_args: {y: 2}}\nalgo: {reject_beyond: 2}"
    (tmp_path / "shared/second.yaml").write_text(second)
    own = "base: shared/second.yaml\ndata: {train: c}\nalgo: {reject_beyond: null}\nlearner:"
    (tmp_path / "own.yaml").write_text(own)
    config = load_config(tmp_path / "own.yaml", ["learner.lr=3"])
    assert (config.model.path, config.data.train, config.algo.reject_beyond) == ("m", "c", None)
    assert (config.learner.lr, config.learner.megatron_args) == (3, {"x": 1, "y": 2})
    assert load_config({"base": str(tmp_path / "own.yaml")}).learner.lr == 1


def test_a_run_as_a_base_keeps_its_folder_to_itself():
    run = ROOT / "tests/stored/format-1/run/config.yaml"
    config = load_config({"base": str(run)})
    assert (config.run.dir, config.batch) == (None, load_config(run).batch)


@pytest.mark.parametrize(
    ("base", "message"),
    [("own.yaml", "is its own base"), ("absent.yaml", "absent.yaml"), ("[a, b]", "one config")],
)
def test_a_bad_base(tmp_path, base, message):
    (tmp_path / "own.yaml").write_text(f"base: {base}")
    with pytest.raises(ConfigError, match=message):
        load_config(tmp_path / "own.yaml")
