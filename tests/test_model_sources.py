"""These tests cover what a model's folder is refused for, its exports' files, and its resumes."""

import fnmatch
import json
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
import torch
import xxhash
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer

import asyncrl
from asyncrl import ConfigError, load_config
from asyncrl.config.schema import ModelSettings
from asyncrl.launch.preflight import preflight
from asyncrl.models.folder import complete_folder
from asyncrl.models.source import open_architecture, open_source, save_model_files
from asyncrl.models.tensors import read_model
from asyncrl.rollout.engines.sglang.engine import SglangEngine
from asyncrl.rollout.engines.sglang.server import Server
from asyncrl.run import lay_out
from tests.conftest import command
from tests.support import reference
from tests.support.audit import read_samples
from tests.support.folders import (
    EMBEDDING,
    HEAD,
    checked_source,
    edit_json,
    edit_tensors,
    load_with_peft,
    make_adapter,
    with_own_head,
    with_tensors,
)
from tests.support.tiny import CHAT_TEMPLATE, WORDS, make_model
from tests.test_engines import assert_sampled_by_their_versions, prepare, sample
from tests.test_stored_runs import STORED

QUERY = "model.layers.0.self_attn.q_proj"
YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("base"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def made_adapter(base, tmp_path_factory):
    return make_adapter(base, tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def adapter(made_adapter, tmp_path):
    return shutil.copytree(made_adapter, tmp_path / "adapter")


@pytest.fixture
def model(base, tmp_path):
    return shutil.copytree(base, tmp_path / "model")


def refusal_of(folder, **overrides):
    with pytest.raises(ConfigError) as raised:
        checked_source(folder, **overrides)
    return str(raised.value)


def weights_of(source):
    return dict(read_model(source.weights, source.architecture))


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        ("v_head.summary.weight", torch.ones(1, 32), "no place for v_head.summary.weight"),
        ("score.weight", torch.ones(1, 32), "no place for score.weight"),
        (f"{QUERY}.bias", torch.ones(64), f"no place for {QUERY}.bias"),
        ("lm_head.bias", torch.ones(64), "no place for lm_head.bias"),
        ("model.layers.2.input_layernorm.weight", torch.ones(32), "no place for model.layers.2."),
        ("norm.weight", torch.ones(32), "no place for norm.weight"),
        (HEAD, torch.ones(1, 32), "lm_head.weight has shape (1, 32)"),
        (f"{QUERY}.weight", torch.ones(64, 32).to(torch.float8_e4m3fn), "F8_E4M3, and quantized"),
        (f"{QUERY}.qweight", torch.ones(4, 64, dtype=torch.int32), "qweight is stored as I32"),
    ],
)
def test_a_tensor_that_cannot_be_used_is_refused_by_name(model, name, tensor, words):
    edit_tensors(model / "model.safetensors", lambda tensors: tensors | {name: tensor})
    assert words in refusal_of(model)


def test_dropping_layers_excuses_no_other_tensor(model):
    edit_tensors(model / "model.safetensors", lambda x: x | {f"{QUERY}.bias": torch.ones(64)})
    assert f"no place for {QUERY}.bias." in refusal_of(model, num_hidden_layers=1)


def test_files_of_any_name_load_unless_they_repeat_a_tensor(base, model):
    (model / "model.safetensors").rename(model / "a.safetensors")
    given = load_file(base / "model.safetensors")
    assert reference.largest_difference(weights_of(checked_source(model)), given) == 0
    save_file({EMBEDDING: -given[EMBEDDING]}, model / "b.safetensors")
    assert "more than once, in a.safetensors and b.safetensors" in refusal_of(model)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, "quantized weights"),
        ({"is_causal": False}, "the model is not causal"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"rope_theta": 500.0}, "has rope_theta and rope_parameters"),
        ({"rope_scaling": YARN, "rope_parameters": {"rope_theta": 5.0}}, "has rope_scaling and"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
    ],
)
def test_a_config_that_would_be_computed_otherwise_is_refused(model, changes, words):
    edit_json(model / "config.json", **changes)
    assert words in refusal_of(model)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "the peft_type IA3"),
        ({"use_dora": True}, "uses use_dora=true"),
        ({"lora_bias": True}, "uses lora_bias=true"),
        ({"init_lora_weights": "pissa"}, 'uses init_lora_weights="pissa"'),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "uses target_parameters="),
        ({"trainable_token_indices": [3]}, "uses trainable_token_indices="),
        ({"a_later_variant": {"on": 1}}, "uses a_later_variant="),
        ({"r": 2}, "where its config gives the rank 2"),
        ({"exclude_modules": ["q_proj"]}, "q_proj.lora_A.weight, for which its config makes no"),
        ({"layers_to_transform": 0}, "layers.1.mlp.down_proj.lora_A.weight, for which"),
        ({"base_model_name_or_path": None}, "no base_model_name_or_path"),
        ({"base_model_name_or_path": "./gone"}, "needs its base model, but there is no folder"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(adapter, changes, words):
    edit_json(adapter / "adapter_config.json", **changes)
    assert words in refusal_of(adapter)


def test_an_adapter_needs_its_own_base_and_safetensors(adapter, made_adapter, tmp_path):
    weights, config = adapter / "adapter_model.safetensors", adapter / "adapter_config.json"
    edit_tensors(weights, lambda x: x | {"base_model.model.score.weight": torch.ones(1, 32)})
    assert "no place for base_model.model.score.weight" in refusal_of(adapter)
    narrow = make_model(tmp_path / "narrow", intermediate_size=16)
    edit_json(config, base_model_name_or_path=str(narrow))
    assert "its base has no model.layers.0.mlp.down_proj.weight of shape" in refusal_of(adapter)
    weights.rename(adapter / "adapter_model.bin")
    assert "has no adapter_model.safetensors" in refusal_of(adapter)
    edit_json(config, base_model_name_or_path=str(made_adapter))
    assert "only another adapter" in refusal_of(adapter)


def test_an_adapter_that_ties_must_have_both_tensors(adapter):
    table = {f"base_model.model.{EMBEDDING}": torch.ones(64, 32)}
    edit_tensors(adapter / "adapter_model.safetensors", lambda tensors: tensors | table)
    options = {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
    edit_json(adapter / "adapter_config.json", **options)
    assert f"of the tied tensors only {EMBEDDING}" in refusal_of(adapter)


def test_an_adapter_brings_its_tokenizer_and_more_tokens(base, adapter, tmp_path):
    assert checked_source(adapter).tokenizer.chat_template == CHAT_TEMPLATE
    larger = make_model(tmp_path / "larger", known=[*WORDS, "new"])
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(larger / name, adapter)
    shutil.copy(base / "config.json", adapter)  # as some trainers do
    table = load_file(larger / "model.safetensors")[EMBEDDING]
    resized = {f"base_model.model.{name}": table for name in (EMBEDDING, HEAD)}
    edit_tensors(adapter / "adapter_model.safetensors", lambda tensors: tensors | resized)
    assert "has shape (65, 32) where the config needs (64, 32)" in refusal_of(adapter)
    source = checked_source(adapter, vocab_size=65)
    assert source.tokenizer("new")["input_ids"] == [64]
    assert source.architecture.tied_embeddings
    assert weights_of(source)[EMBEDDING].equal(table)


def test_an_adapter_and_its_base_come_from_the_hub(base, adapter, task, tmp_path, monkeypatch):
    """Only the download shows that the base's head is its own."""
    own_head = with_tensors(base, tmp_path / "own-head", with_own_head)
    expected = weights_of(checked_source(make_adapter(base, own_head)))
    (own_head / "adapter_config.json").unlink()
    assert HEAD in expected
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="us/base", revision="v2")
    hub = {("us/adapter", None): adapter, ("us/base", "v2"): own_head}

    def snapshot_download(name, allow_patterns, revision):
        snapshot = tmp_path / name / "snapshots" / "0"
        snapshot.mkdir(parents=True, exist_ok=True)
        for file in hub[name, revision].iterdir():
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, snapshot)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    config = load_config(None, [*task, "model.path=us/adapter", f"run.dir={tmp_path / 'run'}"])
    assert "are not here" in " ".join(preflight(config, "check").warnings)
    assert not list(tmp_path.glob("us/**/*.safetensors"))
    checked = preflight(config)
    ours = read_model(checked.model.stored, checked.model.architecture)
    assert reference.largest_difference(ours, expected) == 0
    assert checked_source(checked.source.folder).weights == checked.model.stored  # as under Slurm


@pytest.mark.parametrize(
    ("overrides", "context"),
    [
        ({"rope_scaling": YARN}, 8192),
        ({"rope_scaling": YARN | {"original_max_position_embeddings": 1024}}, 4096),
        ({"rope_scaling": YARN | {"original_max_position_embeddings": 512}}, 2048),
        ({"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, 2048),
    ],
)
def test_yarn_stretches_the_original_context_once(base, overrides, context):
    settings = ModelSettings(path=str(base), overrides=overrides)
    assert open_architecture(settings).context_length == context


def test_engines_get_the_context_of_yarn_in_their_config(base, tmp_path):
    source = checked_source(base, rope_scaling=YARN)
    assert json_in(export_of(source, tmp_path))["max_position_embeddings"] == 2048
    assert json_in(tmp_path / "model_files")["max_position_embeddings"] == 8192
    for_engines = open_architecture(ModelSettings(path=str(tmp_path / "model_files")))
    assert for_engines == source.architecture


@pytest.mark.slow
@pytest.mark.extended
def test_sglang_samples_in_all_of_the_context_of_yarn(task, tmp_path, sglang_python):
    rope = YARN | {"rope_theta": 500.0}
    folder = make_model(tmp_path / "model", max_position_embeddings=64, rope_parameters=rope)
    settings = prepare(task, tmp_path / "files", f"model.path={folder}", "rollout.engine=sglang")
    (tmp_path / "staged").mkdir()
    shutil.copy(folder / "model.safetensors", tmp_path / "staged")
    jobs = [([5 + place % 50 for place in range(236)], 12, 1.0)]
    with tempfile.TemporaryDirectory() as scratch:  # a short path, since it holds sockets
        server = Server(*settings, scratch, tmp_path / "log", seed=0)
        with closing(SglangEngine(server, settings[1])) as engine:
            engine.load(tmp_path / "staged", 0)
            responses = sample(engine, jobs)
    assert_sampled_by_their_versions(jobs, responses, [(folder, reference.load(folder))])


@pytest.fixture
def old_style(model):
    """This is the model with its files as transformers 4 wrote them."""
    older = {"rope_theta": 1e6, "rope_scaling": None, "torch_dtype": "float32"}
    older["transformers_version"] = "4.43.1"
    edit_json(model / "config.json", ["rope_parameters", "dtype", "layer_types"], **older)
    older = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE}
    older["additional_special_tokens"] = ["<user>", "<bot>"]
    edit_json(model / "tokenizer_config.json", ["backend", "extra_special_tokens"], **older)
    (model / "chat_template.jinja").unlink()
    (model / "special_tokens_map.json").write_text('{"eos_token": "<eos>"}')
    return model


def export_of(source, folder):
    """Write all that an export has beside its weights."""
    save_model_files(source, folder / "model_files")
    (folder / "export").mkdir()
    complete_folder(folder / "export", folder / "model_files", "bfloat16")
    return folder / "export"


def json_in(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def test_an_export_keeps_the_files_of_its_source(old_style, tmp_path):
    export = export_of(checked_source(old_style), tmp_path)
    assert json_in(export) == json_in(old_style) | {"torch_dtype": "bfloat16"}

    def small_files(folder):
        files = [x for x in folder.iterdir() if not x.name.startswith(("model", "config"))]
        return {file.name: file.read_bytes() for file in files}

    assert small_files(export) == small_files(old_style)


@pytest.mark.parametrize(
    ("overrides", "changes"),
    [
        ({"rope_theta": 5.0, "num_hidden_layers": 1}, None),
        ({"rope_scaling": YARN}, None),
        ({"rope_parameters": YARN | {"rope_theta": 5.0}}, {"rope_theta": 5, "rope_scaling": YARN}),
    ],
)
def test_overrides_are_exported_in_the_style_of_the_source(
    base, old_style, tmp_path, overrides, changes
):
    for number, folder in enumerate([base, old_style]):
        source = checked_source(folder, **overrides)
        export = export_of(source, tmp_path / str(number))
        assert json_in(export).keys() - {"layer_types"} == json_in(folder).keys() - {"layer_types"}
        loaded = AutoConfig.from_pretrained(export)
        assert loaded.rope_parameters == source.hf_config.rope_parameters
        assert len(loaded.layer_types) == source.architecture.layers
    expected = json_in(old_style) | (changes or overrides) | {"torch_dtype": "bfloat16"}
    assert json_in(export) == expected


def test_an_override_replaces_a_rope_type_under_its_older_name(old_style):
    edit_json(old_style / "config.json", rope_scaling={"type": "linear", "factor": 2.0})
    assert checked_source(old_style, rope_scaling=YARN).architecture.context_length == 8192


def test_an_export_has_the_template_of_its_run_where_the_source_has_one(base, old_style, tmp_path):
    for number, folder in enumerate([base, old_style]):
        source = checked_source(folder)
        source.tokenizer.chat_template = "{{ messages[-1].content }}"
        export = export_of(source, tmp_path / str(number))
        assert AutoTokenizer.from_pretrained(export).chat_template == "{{ messages[-1].content }}"
        assert (export / "chat_template.jinja").exists() == (folder == base)
    expected = json_in(old_style, "tokenizer_config.json")
    expected["chat_template"] = "{{ messages[-1].content }}"
    assert json_in(export, "tokenizer_config.json") == expected


def test_an_exported_config_describes_the_exported_weights(model, tmp_path):
    expected = json_in(model) | {"tie_word_embeddings": False, "dtype": "bfloat16"}
    edit_tensors(model / "model.safetensors", with_own_head)
    edit_json(model / "config.json", architectures=["Qwen3Model"], auto_map={"AutoModel": "a.B"})
    assert json_in(export_of(checked_source(model), tmp_path)) == expected
    assert json_in(tmp_path / "model_files")["architectures"] == ["Qwen3ForCausalLM"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """This checks the run that the first release stored, beside its model."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return lambda *overrides: preflight(
        load_config("run/config.yaml", ["learner.megatron_args={}", *overrides])
    )


def add_dora(folder):
    make_adapter(folder, folder, use_dora=True)


def add_value_head(folder):
    edit_tensors(folder / "model.safetensors", lambda x: x | {"v_head.weight": torch.ones(1, 16)})


@pytest.mark.parametrize(
    ("change", "unused"),
    [
        (lambda folder: edit_tensors(folder / "model.safetensors", with_own_head), HEAD),
        (lambda folder: make_adapter(folder, folder), "adapter_model.safetensors"),
        (add_dora, "adapter_model.safetensors"),
        (add_value_head, "v_head.weight"),
        (lambda folder: edit_json(folder / "config.json", rope_parameters=YARN), None),
    ],
    ids=["own head", "adapter", "refused adapter", "value head", "yarn"],
)
def test_a_run_of_the_first_release_goes_on_as_it_began(stored, change, unused):
    began_with, identity = load_file("model/model.safetensors"), json_in(Path("run"), "run.json")
    identity = identity["identity"]
    change(Path("model"))
    # The first release hashed the start of the first safetensors file, whatever that held.
    first_file = min(Path("model").glob("*.safetensors")).read_bytes()
    identity["model.weights"] = xxhash.xxh3_64_hexdigest(first_file[: 2**20])
    if unused is None:
        rope = YARN | {"rope_theta": 1e4, "original_max_position_embeddings": 2048}
        identity["model.architecture"]["rope_scaling"] = rope
    edit_json(Path("run/run.json"), identity=identity)
    for _ in range(2):  # The first start rewrites the identity.
        checked = stored()
        assert checked.resume_step == 3
        assert reference.largest_difference(weights_of(checked.source), began_with) == 0
        assert unused is None or unused in " ".join(checked.warnings)
        lay_out(checked)
        assert open_architecture(ModelSettings(path="run/model_files")).tied_embeddings


def test_a_first_release_run_without_steps_starts_as_a_new_one(stored):
    make_adapter("model", "model")
    shutil.rmtree("run/checkpoints")
    assert stored().model.stored.adapter == str(Path("model").absolute())


def test_a_resume_notices_another_adapter(stored):
    def start_on(path):
        checked = stored(f"model.path={path}", "run.dir=new")
        edit_json(Path("run/run.json"), identity=checked.identity)

    def assert_refused(path):
        with pytest.raises(ConfigError, match="does not have the adapter that the run started"):
            stored(f"model.path={path}")

    make_adapter("model", "adapter")
    start_on("model")
    assert_refused("adapter")
    start_on("adapter")
    assert_refused("model")
    assert_refused(make_adapter("model", "other", seed=1))
    Path("model").rename("moved")
    edit_json(Path("adapter/adapter_config.json"), base_model_name_or_path="moved")
    assert stored("model.path=adapter").resume_step == 3
    edit_json(Path("adapter/adapter_config.json"), lora_alpha=7)
    assert_refused("adapter")


@pytest.mark.slow
def test_a_run_trains_on_top_of_an_adapter_and_exports_both(task, old_style, tmp_path):
    adapter = make_adapter(old_style, tmp_path / "adapter", modules_to_save=["lm_head"])
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(old_style / name, adapter)
    edit_json(adapter / "tokenizer_config.json", chat_template=f"w1 {CHAT_TEMPLATE}")
    first = load_with_peft(old_style, adapter)
    settings = [f"model.path={adapter}", "lora={rank: 2, alpha: 64}", "run.steps=2"]
    run = asyncrl.train(load_config(None, [*task, *settings, f"run.dir={tmp_path / 'run'}"]))
    samples = [x for x in read_samples(run) if set(x["versions"]) == {0}]
    assert samples

    @torch.no_grad()
    def logprobs_under(model):
        pairs = [(x["prompt_tokens"], x["tokens"]) for x in samples]
        return torch.cat([reference.logprobs_of(model, *pair) for pair in pairs])

    sampled = torch.tensor([value for x in samples for value in x["logprobs"]])
    assert (logprobs_under(first) - sampled).abs().max() < 1e-4
    trained = logprobs_under(reference.load(run / "model"))
    assert (trained - sampled).abs().max() > 1e-2
    assert json_in(run / "model") == json_in(old_style) | {"tie_word_embeddings": False}
    both = load_with_peft(old_style, run / "model" / "adapter")
    assert (logprobs_under(both) - trained).abs().max() < 1e-4
    for folder in (run / "model", run / "model" / "adapter"):
        next_source = open_source(ModelSettings(path=str(folder)))
        assert next_source.tokenizer.chat_template == f"w1 {CHAT_TEMPLATE}"

    shutil.rmtree(adapter)
    assert command("export", run, tmp_path / "export").returncode == 0
    for name in ("config.json", "adapter/adapter_config.json", "adapter/adapter_model.safetensors"):
        assert (tmp_path / "export" / name).read_bytes() == (run / "model" / name).read_bytes()
