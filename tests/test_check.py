"""Bad settings and input give one clear message and exit code 2, before anything is started."""

import importlib.metadata
import json
import shutil

import pytest

from tests.support.tiny import make_model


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
        ("model.overrides.hidden_act=gelu", "the activation gelu"),
        ("model.overrides.rope_scaling={rope_type: dynamic, factor: 2.0}", "dynamic rope scaling"),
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


def test_an_unsupported_architecture(refused, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert "architecture gpt2" in refused(f"model.path={tmp_path}")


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
    assert "there is Ray 2.40.0" in cli("check", *task, "run.launcher=ray")[2]
