"""Bad settings and input give one clear message and exit code 2, before anything is started."""

import importlib.metadata
import json
import re
import shutil
from pathlib import Path

import pytest

from tests.support.tiny import make_model

ROOT = Path(__file__).parents[1]
STORED_RUN = ROOT / "tests/stored/format-1/run"


@pytest.fixture
def refused(cli, task, tmp_path):
    """This fixture tries to train, expects a clean refusal, and returns its message."""

    def refused(*overrides, base=task):
        code, _, error = cli("train", *base, *overrides)
        assert (code, error.count("error: "), "Traceback" in error) == (2, 1, False)
        assert not (tmp_path / "runs").exists()
        return error

    return refused


def test_says_what_would_run(cli, task):
    code, text, _ = cli("check", *task, "run.steps=7")
    assert code == 0
    assert "7 of 2 prompts x 4 = 8 responses, up to 96 tokens" in text
    report = json.loads(cli("check", *task, "data.max_prompt_tokens=8", "--json")[1])
    assert (report["rows"], report["skipped"]) == (8, 2)
    assert report["first"] == {"prompt": "w0", "answer": "none"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("run.stepz=3", "Did you mean run.steps"),
        ("data.train=absent.jsonl", "data.train: there is no file absent.jsonl"),
        ("data.eval=absent.jsonl", "data.eval: there is no file"),
        ("data.prompt_key=text", "Its columns are prompt, answer"),
        ("data.max_prompt_tokens=1", "skips all 10 rows"),
        ("eval.every_steps=5", "no data.eval"),
        ("model.path=./absent", "there is no folder ./absent"),
        ("model.overrides.rope_thta=5", "Did you mean rope_theta"),
        ("model.overrides.hidden_size=64", "where the config needs (64, 64)"),
        ("model.overrides.num_hidden_layers=3", "model.layers.2.input_layernorm.weight is missing"),
        ("model.overrides.hidden_act=nothing", "cannot build or train a model with this config"),
        ("reward.fn=absent.py:score", "there is no file"),
        ("reward.fn=maths", "Did you mean math"),
        ("reward.fn=env", "env.fn is not set"),
        ("reward.fn=[math, math]", "distinct names"),
        ("reward.fn=[{fn: math, wieght: 2}]", "Unknown setting reward.fn.0.wieght"),
        ("reward.fn=overlong", "reward.args of overlong"),
        ("reward.args.depth=1", "does not take depth"),
        ("data.train=[]", "data.train: the list is empty"),
        ("data.prompt_template=absent.jinja", "neither Jinja nor a readable file"),
        ("data.prompt_template={{ level }}", "row 0: prompt cannot be turned into a prompt"),
        ("data.chat_template={{ 1 }}", "leaves the user's message out"),
        ("env.fn=absent.py:Game", "env.fn: there is no file"),
        ("env.tools=[calculator]", "env.tools must be file.py:name"),
        ("eval.target=0.5", "eval.target needs data.eval"),
        ("cluster.address=auto", "run.launcher is not ray"),
        ("rollout.max_new_tokens=2040", "beyond the model's context of 2048"),
        ("rollout.tensor_parallel=2", "needs rollout.engine=sglang"),
        ("rollout.sglang_args.page_size=2", "rollout.engine is not sglang"),
        ("learner.tensor_parallel=4", "does not divide the model's 2 key-value heads"),
        ("learner.pipeline_parallel=3", "is more than the model's 2 layers"),
        ("learner.expert_parallel=2", "the model has no experts"),
        ("learner.replay_routing=true", "the model has no experts"),
        ("learner.kernels=transformer_engine", "transformer_engine"),
        ("learner.megatron_args.optimizer_cpu_offload=true", "needs a GPU"),
        ("weights.transport=collective", "needs rollout.engine=sglang"),
        ("algo.loss=grpo", "loss is pg, ppo"),
        ("algo.loss=absent.py:loss", "algo.loss: there is no file"),
        ("algo.proximal=published", "needs a loss that clips"),
        ("algo={preset: dapo, correction: band}", "would do nothing"),
    ],
)
def test_a_bad_setting(refused, override, message):
    assert message in refused(override)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("recompute_granularty=full", "Did you mean recompute_granularity"),
        ("hidden_dropout=0.1", "could change the gradient"),
        ("recompute_granularity=full", "Megatron refuses"),
        ("adam_eps=small", "valid number"),
    ],
)
def test_bad_megatron_args(refused, argument, message):
    assert message in refused(f"learner.megatron_args.{argument}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("page_sise=2", "Did you mean page_size"),
        pytest.param("page_size=large", "invalid int value", marks=pytest.mark.extended),
        ("host=0.0.0.0", "asyncrl sets it"),
        pytest.param("tensor_parallel_size=2", "asyncrl sets it", marks=pytest.mark.extended),
        ("preferred_sampling_params={top_p: 0.5}", "would differ from the policy"),
    ],
)
def test_bad_sglang_args(refused, sglang_python, argument, message):
    assert message in refused("rollout.engine=sglang", f"rollout.sglang_args.{argument}")


@pytest.mark.parametrize(
    "other", ["filter.keep=varied", "algo.preset=gspo", "algo.reject_beyond=2"]
)
def test_split_is_refused_with_what_needs_whole_groups(refused, other):
    assert "error: staleness.overdue=split trains on parts" in refused(
        "staleness.overdue=split", other
    )


def test_an_interpreter_without_sglang(refused):
    assert "has no SGLang" in refused("rollout.engine=sglang", "rollout.sglang_python=/no/python")


def test_a_missing_config_file(refused):
    assert "Cannot read the config file absent.yaml" in refused(base=["absent.yaml"])


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("hidden_act=gelu", "the activation gelu"),
        ("rope_scaling={rope_type: dynamic, factor: 2.0}", "dynamic rope scaling"),
    ],
)
def test_what_megatrons_layers_cannot_compute(refused, override, words):
    message = refused(f"model.overrides.{override}", "learner.layers=megatron")
    assert words in message and "Set learner.layers=transformers" in message


def test_an_unsupported_architecture(refused, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt99"}')
    assert "architecture gpt99" in refused(f"model.path={tmp_path}")


def test_damaged_weights(refused, task_folder, tmp_path):
    model = shutil.copytree(task_folder / "model", tmp_path / "copy")
    (model / "model.safetensors").write_bytes(b"version https://git-lfs")
    assert "cannot read the weights" in refused(f"model.path={model}")
    (model / "model.safetensors.index.json").write_text('{"weight_')
    assert "cannot read the weights" in refused(f"model.path={model}")


def test_a_tokenizer_larger_than_the_model(refused, tmp_path):
    model = make_model(tmp_path / "small", vocab_size=8)
    assert "the model has only 8 tokens" in refused(f"model.path={model}")


def test_a_folder_with_other_things_is_not_overwritten(refused, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    assert "would overwrite its config.yaml" in refused(f"run.dir={tmp_path}")
    assert (tmp_path / "config.yaml").read_text() == "mine"


@pytest.mark.slow
def test_smollm2_cannot_be_split_in_two(refused, smollm2):
    error = refused("learner.tensor_parallel=2", "run.device=cpu", base=[f"model.path={smollm2}"])
    assert "9 attention heads. This model can take: 1, 3." in error


@pytest.mark.parametrize("command", ["status", "stop", "export"])
def test_commands_refuse_what_is_not_a_run(cli, tmp_path, command):
    code, _, error = cli(command, tmp_path)
    assert (code, "is not a run's folder" in error) == (2, True)


def test_unsupported_versions_are_named(cli, task, monkeypatch):
    versions = {"transformer-engine": "1.13.0", "megatron-core": "0.12.0", "ray": "2.40.0"}
    real = importlib.metadata.version
    monkeypatch.setattr("importlib.metadata.version", lambda name: versions.get(name) or real(name))
    code, text, _ = cli("check", *task)
    assert (code, "Engine 1.13.0" in text, "megatron-core 0.12.0" in text) == (0, True, True)
    assert "there is Ray 2.40.0" in cli("train", *task, "run.launcher=ray")[2]


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("configs/qwen*.yaml")), ids=lambda x: x.stem)
def test_a_recipe_is_checked_without_its_weights_and_packages(cli, tmp_path, monkeypatch, recipe):
    family = {"family": "qwen3_moe", "num_experts": 8} if "a3b" in recipe.name else {}
    shape = {"num_key_value_heads": 4, "max_position_embeddings": 32768}
    model = make_model(tmp_path / "model", **family, **shape)
    (model / "model.safetensors").unlink()
    (tmp_path / "data.jsonl").write_text('{"prompt": "w1", "answer": "7"}\n')
    monkeypatch.setattr("asyncrl.launch.preflight.versions._version_of", lambda _: None)
    monkeypatch.setattr("asyncrl.learner.check._check_megatron_args", lambda *_: None)  # seconds
    local = [f"model.path={model}", "data.train=data.jsonl", "data.eval=data.jsonl"]
    lacking = ["rollout.sglang_python=/no/python", "log.tensorboard=true"]
    code, text, error = cli("check", recipe, *local, *lacking)
    assert code == 0, error
    for words in ["estimated for each learner GPU", "no SGLang", "tensorboard", "are not here"]:
        assert words in text
    assert ("needs Ray" in text) == ("launcher: ray" in recipe.read_text())


@pytest.mark.parametrize(
    ("part", "step"),
    [
        ("", ""),
        ("checkpoints", ""),
        ("checkpoints/step-000003", " --step 3"),
        ("checkpoints/step-000003/learner", " --step 3"),
    ],
)
def test_a_checkpoint_as_the_model_points_to_export(refused, part, step):
    assert f"`asyncrl export {STORED_RUN}{step}`" in refused(f"model.path={STORED_RUN / part}")


def test_a_checkpoint_outside_its_run_points_to_export(refused):
    checkpoint = ROOT / "tests/stored/format-1-learners/megatron-0.16-plain"
    assert "asyncrl export" in refused(f"model.path={checkpoint}")


@pytest.mark.parametrize("command", ["", "check", "bench", "report", "import verl"])
def test_help_shows_no_python_types(cli, command):
    code, text, _ = cli(*command.split(), "--help")
    assert (code, "--help" in text, re.findall(r"<bool>|list\[", text)) == (0, True, [])


@pytest.mark.slow
def test_report_takes_a_benchmarks_runs_and_skips_what_is_no_run(cli, tmp_path):
    for name in ["one", "bench/synchronous", "bench/configured", "cut-off/synchronous"]:
        shutil.copytree(STORED_RUN, tmp_path / "runs" / name)
    (tmp_path / "runs/empty").mkdir()
    (tmp_path / "runs/notes.txt").touch()
    code, _, error = cli("report", *sorted(tmp_path.glob("runs/*")), "--out=page.html")
    assert (code, error.count("Skipped")) == (0, 2), error
    page = (tmp_path / "page.html").read_text()
    assert all(name in page for name in ["runs/one", "bench/configured", "cut-off/synchronous"])
    assert cli("report", "runs/empty", "runs/notes.txt")[0] == 2
    assert cli("report", "runs/one", "runs/mistyped")[0] == 2
