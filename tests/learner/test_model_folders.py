"""Each kind of folder gives transformers' log-probabilities, in the learner and in an engine."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from asyncrl import load_config
from asyncrl.launch.preflight import preflight
from asyncrl.models.source import save_model_files
from asyncrl.models.stacked_adapter import copy_adapter
from asyncrl.models.tensors import read_model
from asyncrl.rollout.engines.embedded import EmbeddedEngine
from asyncrl.rollout.engines.interface import Request
from tests.learner.common import EP2, PP2, TEMPERATURE, TP2, as_samples, make_step
from tests.support import reference
from tests.support.folders import (
    EMBEDDING,
    HEAD,
    checked_source,
    edit_json,
    edit_tensors,
    load_with_peft,
    make_adapter,
    make_expert_adapter,
    with_own_head,
    with_tensors,
)

# One version of Megatron will do, since the files are read before it has a say.
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("train", ["installed"], indirect=True)]

ROUNDS = make_step(1)[:1]
PROMPT = [3, 9, 10, 11, 12, 0, 4]
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


def changed(change):
    return lambda base, folder: with_tensors(base, folder, change)


def headless(base, folder):
    shutil.copytree(base, folder)
    reference.load(base).model.save_pretrained(folder)
    assert "embed_tokens.weight" in load_file(folder / "model.safetensors")


def fused(base, folder):
    with_tensors(base, folder, lambda _: reference.load(base).state_dict())
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(folder / "model.safetensors")


def with_strays(base, folder):
    shutil.copytree(base, folder)
    others = {name: -x for name, x in load_file(base / "model.safetensors").items()}
    for name in ("adapter_model", "consolidated", "z"):
        save_file(others, folder / f"{name}.safetensors")


def beside_an_index(base, folder):
    reference.load(base).save_pretrained(folder, max_shard_size="30KB")
    assert (folder / "model.safetensors.index.json").exists()
    shutil.copytree(base, folder, dirs_exist_ok=True)
    edit_tensors(folder / "model.safetensors", lambda x: x | {EMBEDDING: -x[EMBEDDING]})


def named_by_the_config(base, folder):
    with_strays(base, folder)
    edit_json(folder / "config.json", transformers_weights="z.safetensors")


def old_style_yarn(base, folder):
    shutil.copytree(base, folder)
    rope = {"rope_theta": 500.0, "rope_scaling": YARN, "max_position_embeddings": 16}
    edit_json(folder / "config.json", without=["rope_parameters"], **rope)


# Each kind has the model that it is made from, what makes it, and the learner's layout.
FOLDERS = {
    "own head": ("qwen3", changed(with_own_head), [PP2]),
    "equal head": ("qwen3", changed(lambda x: x | {HEAD: x[EMBEDDING]}), [PP2]),
    "only a head": ("qwen3", changed(lambda x: {HEAD: x.pop(EMBEDDING)} | x), [PP2]),
    "no prefix": ("llama", headless, [TP2]),
    "fused experts": ("moe", fused, [TP2, EP2]),
    "rotary buffers": (
        "llama",
        changed(lambda x: x | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}),
        [],
    ),
    "stray files": ("qwen2", with_strays, []),
    "beside an index": ("qwen2", beside_an_index, []),
    "named by the config": ("qwen2", named_by_the_config, []),
    "yarn": ("qwen3", old_style_yarn, []),
}
PATTERNS = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"layers\.1\.mlp\.up_proj": 20}}
ON_EMBEDDING = {"target_modules": ["embed_tokens", "v_proj"]}
TIES = {"ensure_weight_tying": True}
ADAPTERS = {
    "plain": ("qwen3", {}, [TP2]),
    "patterns and rslora": ("qwen2", PATTERNS | {"use_rslora": True}, [TP2]),
    "some layers": ("llama", {"layers_to_transform": [1], "exclude_modules": ["o_proj"]}, [PP2]),
    "biases": ("qwen2", {"bias": "all", "target_modules": r".*\.(q|down)_proj"}, [TP2]),
    "saved head": ("qwen3", {"modules_to_save": ["lm_head", "norm"]}, [PP2]),
    "saved embedding": ("qwen3", ON_EMBEDDING | {"modules_to_save": ["lm_head", "mlp"]}, []),
    "saved and tied": ("qwen3", {"modules_to_save": ["embed_tokens"]} | TIES, [PP2]),
    "embedding and head": ("mistral", {"target_modules": ["embed_tokens", "lm_head"]}, [TP2]),
    "tied embedding": ("qwen3", ON_EMBEDDING, [TP2]),
    "tied factors": ("qwen3", ON_EMBEDDING | TIES, []),
    "experts": ("moe", None, [TP2, EP2]),
}


def adapter_of(kind, models, folder):
    family, options, _ = ADAPTERS[kind]
    if options is None:
        return make_expert_adapter(models[family], folder)
    return make_adapter(models[family], folder, **options)


@torch.no_grad()
def logprobs_under(model):
    return {
        key: reference.logprobs_of(model, x["prompt_tokens"], x["tokens"], TEMPERATURE)
        for key, x in as_samples(ROUNDS).items()
    }


def distance(first, second):
    return reference.largest_difference(logprobs_under(first), logprobs_under(second))


@pytest.fixture
def compare(train, task, tmp_path, record_property):
    """This compares a model with the learner, with an engine under `eval`, and with the export."""

    def compare(folder, model, layout, *settings):
        settings = [f"model.path={folder}", f"run.dir={tmp_path / 'run'}", *settings]
        data = next(x for x in task if x.startswith("data.train")).replace("train=", "eval=")
        checked = preflight(load_config(None, [*task, data, *settings]), "eval")
        facts, files = checked.model, tmp_path / "model_files"
        save_model_files(checked.source, files)

        start = {"model": facts.architecture, "weights": facts.stored}
        (ours,) = train(folder, layout, [ROUNDS], **start)
        in_learner = reference.largest_difference(ours["logprobs"], logprobs_under(model))

        (tmp_path / "staged").mkdir()
        published = {name: x.clone() for name, x in read_model(facts.stored, facts.architecture)}
        save_file(published, tmp_path / "staged" / "0.safetensors")
        engine, outputs = EmbeddedEngine(checked.config, facts, files, seed=0), []
        engine.load(tmp_path / "staged", 0)
        engine.submit(Request(0, list(PROMPT), 16, 1.0, may_stop=False))
        while polled := engine.poll():
            outputs += polled
        expected = reference.logprobs_of(model, PROMPT, [x.tokens[0] for x in outputs]).detach()
        in_engine = float((expected - torch.tensor([x.logprobs[0] for x in outputs])).abs().max())

        train(folder, layout, [], export=tmp_path / "export", **start)
        exported = distance(reference.load(tmp_path / "export"), model)
        record_property("differences", (in_learner, in_engine, exported))
        assert max(in_learner, in_engine, exported) < 1e-4
        return checked

    return compare


@pytest.mark.parametrize("kind", FOLDERS)
def test_a_folder_computes_what_it_does_in_transformers(compare, models, tmp_path, kind):
    (family, make, layout), folder = FOLDERS[kind], tmp_path / "model"
    make(models[family], folder)
    model = reference.load(folder)
    checked = compare(folder, model, layout)
    is_tied = model.lm_head.weight is model.model.embed_tokens.weight
    assert checked.model.architecture.tied_embeddings == is_tied
    warned = {"own head": "untied", "stray files": "consolidated", "beside an index": "model-0"}
    assert kind not in warned or warned[kind] in " ".join(checked.warnings)


def test_an_override_may_drop_layers(compare, models):
    model = AutoModelForCausalLM.from_pretrained(models["mistral"], num_hidden_layers=2)
    compare(models["mistral"], model, [], "model.overrides.num_hidden_layers=2")


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_computes_what_it_does_in_peft(compare, models, tmp_path, kind):
    family, _, layout = ADAPTERS[kind]
    adapter = adapter_of(kind, models, tmp_path / "adapter")
    model = load_with_peft(models[family], adapter)
    assert distance(model, reference.load(models[family])) > 0.1
    checked = compare(adapter, model, layout)
    stays_tied = family in ("qwen3", "llama") and not kind.endswith(("head", "embedding"))
    assert checked.model.architecture.tied_embeddings == stays_tied


def test_an_adapter_beside_weights_is_applied_to_them(compare, models, tmp_path):
    folder = make_adapter(models["qwen3"], shutil.copytree(models["qwen3"], tmp_path / "model"))
    edit_json(folder / "adapter_config.json", base_model_name_or_path="./elsewhere")
    model = reference.load(folder)
    assert distance(model, reference.load(models["qwen3"])) > 0.1
    compare(folder, model, [])


@pytest.mark.parametrize("kind", [None, *ADAPTERS])
def test_an_exported_adapter_includes_the_first_and_starts_a_run(
    train, compare, models, tmp_path, kind
):
    base, run = models[ADAPTERS[kind][0] if kind else "qwen2"], tmp_path / "first-run"
    source = checked_source(adapter_of(kind, models, tmp_path / "first") if kind else base)
    save_model_files(source, run / "model_files")
    if kind:
        copy_adapter(source.folders, run / "first_adapter")
    start = {"model": source.architecture, "weights": source.weights, "export": run / "model"}
    train(source.folder, ["lora={rank: 3, alpha: 96}"], [ROUNDS], **start)
    trained = reference.load(run / "model")
    assert (
        distance(trained, load_with_peft(base, source.folder) if kind else reference.load(base))
        > 0.1
    )
    assert distance(trained, load_with_peft(base, run / "model" / "adapter")) < 1e-4
    compare(run / "model" / "adapter", trained, [])
