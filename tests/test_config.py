from pathlib import Path

import pytest

from asyncrl import ConfigError, load_config
from asyncrl.config import dump_config
from asyncrl.config.schema import all_settings
from scripts.settings_page import page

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


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("run:\n  steps: 3\n", "model.path must be set.\ndata.train must be set."),
        (MINIMAL + "model:\n  path: n\n", "model is set twice"),
        (MINIMAL + "run.steps: 3\n", "nested under its section"),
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
    assert len(all_settings()) < 150
    assert (ROOT / "docs/settings.md").read_text() == page(), "run scripts/settings_page.py"
