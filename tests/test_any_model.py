"""Models without a family are checked, sampled from and trained as transformers builds them."""

import json

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from asyncrl import ConfigError, load_config
from asyncrl.launch.preflight import preflight
from asyncrl.models.images import ImageReader
from asyncrl.models.miniature import make_miniature
from asyncrl.models.packing import attention
from asyncrl.models.packing.pack import pack
from asyncrl.models.packing.recurrent import Branches, causal_convolution, scan
from asyncrl.models.route import choose_route
from asyncrl.models.shrinking import Shrinking
from asyncrl.models.tensors import read_model
from asyncrl.rollout.engines.embedded import EmbeddedEngine
from asyncrl.rollout.engines.interface import Request
from tests.conftest import assert_sound, command, finish
from tests.learner import general
from tests.learner.common import make_step
from tests.learner.general import ON_THE_TREE, PLAIN
from tests.support import reference
from tests.support.audit import read_jsonl
from tests.support.images import VISION_MODELS, make_image_task
from tests.support.tiny import make_model
from tests.support.todays_models import make_todays_model

slow = pytest.mark.slow
CPU = torch.device("cpu")


def random_pack(seed):
    chance = np.random.default_rng(seed)
    sequences = [chance.integers(0, 2, chance.integers(1, 9)) for _ in range(7)]
    return pack(sorted(sequences, key=lambda tokens: tokens.tobytes()))


@pytest.mark.parametrize("seed", range(20))
def test_a_recurrence_goes_through_each_shared_token_once(seed):
    packed, seen = random_pack(seed), []
    inputs, weight = torch.randn(len(packed.tokens), 3), torch.randn(3, 4)

    def running_sum(parts, state):
        seen.append(parts[0].shape[1])
        sums = parts[0].cumsum(dim=1) + (0 if state is None else state)
        return sums, sums[:, -1:]

    sums = scan(running_sum, [inputs[None]], Branches.of(packed, CPU))[0]
    convolved = causal_convolution(inputs, weight, Branches.of(packed, CPU))
    assert sum(seen) == len(packed.tokens)
    for path in packed.paths:
        alone = torch.nn.functional.conv1d(inputs[path].T, weight[:, None], padding=3, groups=3)
        torch.testing.assert_close(convolved[path], alone.T[: len(path)])
        torch.testing.assert_close(sums[path], inputs[path].cumsum(dim=0))


@pytest.mark.parametrize("window", [1, 5, 40])
def test_a_window_is_kept_over_several_blocks_of_queries(monkeypatch, window):
    monkeypatch.setattr(attention, "CPU_RUN_TOKENS", 0)
    monkeypatch.setattr(attention, "SCORED_QUERIES", 7)
    packed = pack([np.arange(50), np.r_[np.arange(20), np.zeros(30, int)]])
    query, key, value = torch.randn(3, len(packed.tokens), 2, 4)
    found = attention.packed_attention(
        query, key, value, attention.layout_of(packed, CPU), 0.3, window
    )
    visible = torch.ones(50, 50).tril().triu(1 - window).bool()
    for path in packed.paths:
        alone = (x[path].transpose(0, 1) for x in (query, key, value))
        expected = torch.nn.functional.scaled_dot_product_attention(*alone, visible, scale=0.3)
        torch.testing.assert_close(found[path], expected.transpose(0, 1))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return general.maker_of_models(tmp_path_factory)


@pytest.fixture
def check(task, tmp_path):
    def check(folder, *overrides):
        settings = [*task, f"run.dir={tmp_path / 'run'}", f"model.path={folder}", *overrides]
        return preflight(load_config(None, settings), "check")

    return check


def sample(checked, folder, prompts, images=None):
    """Sample three responses to each prompt, of which some end early, through a weight update."""
    engine = EmbeddedEngine(checked.config, checked.model, folder, 0, images)
    engine.load(folder, 0)
    requests = []
    for prompt in prompts:
        for length in (3, 14, 14):
            requests.append(
                Request(len(requests), list(prompt.tokens), length, 1.0, may_stop=False)
            )
            requests[-1].images = prompt.images
            engine.submit(requests[-1])
    logprobs = [[] for _ in requests]
    for step in range(16):
        if step == 9:
            engine.load(folder, 1)
        for output in engine.poll():
            logprobs[output.id] += output.logprobs
    assert not engine.poll()
    return [(x.context, torch.tensor(found)) for x, found in zip(requests, logprobs, strict=True)]


@slow
@pytest.mark.parametrize("name", ON_THE_TREE | PLAIN)
def test_the_embedded_engine_matches_transformers(check, folders, name):
    checked, model = check(folders(name)), general.load(folders(name))
    is_recurrent = name in ("qwen3_next", "lfm2")
    assert (checked.model.engine_attention != "asyncrl") == is_recurrent
    assert any("embedded engine gives each" in x for x in checked.warnings) == is_recurrent
    prompts = [group.prompt for groups in make_step(1) for group in groups]
    for ids, found in sample(checked, folders(name), prompts):
        expected = reference.logprobs_of(model, ids[: -len(found)], ids[-len(found) :])
        assert (found - expected).abs().max() < 1e-4


@slow
@pytest.mark.parametrize("name", VISION_MODELS)
def test_the_embedded_engine_sees_each_prompt_with_its_own_images(check, folders, tmp_path, name):
    groups, model = general.with_images(folders(name), tmp_path)
    prompts, reader = [group.prompt for group in groups], ImageReader(folders(name), tmp_path)
    sampled = sample(check(folders(name)), folders(name), prompts, reader)
    assert reader.tensors_of.cache_info().misses == 3
    for number, (ids, found) in enumerate(sampled):
        prompt = prompts[number // 3]
        logits = model.logits_given(prompt, torch.tensor([ids]))[0, -len(found) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(found)), ids[-len(found) :]]
        assert (found - expected).abs().max() < 1e-4


@slow
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (
            "learner.tensor_parallel=2",
            "tensor_parallel needs Megatron's layers.*gemma3_text is not",
        ),
        ("learner.megatron_args.sequence_parallel=true", "sequence_parallel needs Megatron's"),
        ("learner.layers=megatron", "gemma3_text is not supported on Megatron's layers"),
        ("learner.freeze_vision=true", "has no vision tower"),
    ],
)
def test_what_the_general_route_lacks_is_refused(check, folders, setting, message):
    with pytest.raises(ConfigError, match=message):
        check(folders("gemma3"), setting)


@slow
def test_check_says_why_a_model_leaves_its_family_and_what_it_then_lacks(cli, task, tmp_path):
    folder = make_model(tmp_path / "model", "llama", mlp_bias=True)
    code, output, _ = cli("check", *task, f"model.path={folder}")
    assert code == 0
    assert "transformers' layers: the model uses mlp_bias" in output
    assert "They lack tensor, pipeline" in output


@slow
@pytest.mark.parametrize(
    ("name", "message"), [("bert", "is not causal"), ("t5", "is not a causal language model")]
)
def test_a_model_that_is_not_causal_is_refused(check, tmp_path, name, message):
    folder = make_model(tmp_path / "model")
    (folder / "config.json").write_text(json.dumps({"model_type": name}))
    with pytest.raises(ConfigError, match=message):
        check(folder)


@slow
def test_gpt2_loads_as_it_was_published(check, tmp_path):
    """Its files have no prefix, and hold each layer's causal mask."""
    file = (
        make_todays_model(tmp_path / "model", "gpt2", tie_word_embeddings=True)
        / "model.safetensors"
    )
    tensors = {name.removeprefix("transformer."): x for name, x in load_file(file).items()}
    save_file(tensors | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, file)
    assert check(file.parent).model.stored.is_tied
    with pytest.raises(ConfigError, match="no plain linear layer"):
        check(file.parent, "lora.rank=2")


@slow
@pytest.mark.parametrize(
    "prefix", ["vision_tower.vision_model.", "vision_tower.", "model.vision_tower."]
)
def test_a_tensor_loads_under_each_name_that_transformers_has_had(check, tmp_path, prefix):
    """Gemma 3 was published with the first of these, which its exports get."""
    folder = make_todays_model(tmp_path / "model", "gemma3_with_vision")
    given = load_file(folder / "model.safetensors")
    save_file(
        {x.replace("vision_tower.", prefix): given[x] for x in given}, folder / "model.safetensors"
    )
    checked = check(folder)
    read = dict(read_model(checked.model.stored, checked.model.architecture))
    published = {x.replace("vision_tower.", "vision_tower.vision_model."): given[x] for x in given}
    assert reference.largest_difference(read, published) == 0


@slow
def test_experts_load_either_way_round_and_leave_as_they_were_published(check, tmp_path):
    folder = make_todays_model(tmp_path / "model", "qwen3_vl_moe")
    in_memory = {name: x.clone() for name, x in general.load(folder).state_dict().items()}
    published = {x: y.mT.contiguous() if ".experts." in x else y for x, y in in_memory.items()}
    for stored in (in_memory, published):
        save_file(stored, folder / "model.safetensors")
        assert reference.largest_difference(general.load(folder).state_dict(), in_memory) == 0
        facts = check(folder).model
        assert (
            reference.largest_difference(read_model(facts.stored, facts.architecture), published)
            == 0
        )


@slow
def test_an_adapter_applies_where_the_files_have_other_names_than_peft(check, folders, tmp_path):
    options = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    adapted = get_peft_model(general.load(folders("qwen2_5_vl")), options)
    adapted.save_pretrained(tmp_path / "adapter")
    checked, merged = check(tmp_path / "adapter"), adapted.merge_and_unload()
    read = dict(read_model(checked.model.stored, checked.model.architecture))
    assert (
        reference.largest_difference(read, general.in_files(merged, merged.named_parameters()))
        < 1e-6
    )


@slow
def test_images_are_refused_for_a_model_that_was_not_compared_on_them(check, tmp_path):
    settings = make_image_task(tmp_path, "smolvlm")
    config = tmp_path / "model" / "config.json"
    config.write_text(config.read_text().replace('"idefics3"', '"smolvlm"'))
    with pytest.raises(ConfigError, match="a smolvlm model can be trained on text only"):
        check(tmp_path / "model", *settings)


@slow
def test_images_take_a_family_to_the_general_route(check, tmp_path):
    settings = make_image_task(tmp_path, "qwen3_5")
    assert check(tmp_path / "model").config.learner.layers == "megatron"
    assert check(tmp_path / "model", *settings).config.learner.layers == "transformers"
    with pytest.raises(ConfigError, match="Megatron's layers take only text"):
        check(tmp_path / "model", *settings, "learner.layers=megatron")


@slow
def test_images_that_are_only_evaluated_leave_the_vision_tower_frozen(check, tmp_path):
    make_image_task(tmp_path, "smolvlm")
    facts = check(tmp_path / "model", f"data.eval={tmp_path / 'data.jsonl'}").model
    assert facts.has_images and not facts.trains_on_images


@slow
def test_a_stop_token_may_be_added_on_resume_but_the_rope_may_not_change(check, folders):
    def shape_with(*overrides):
        return check(folders("smolvlm"), *overrides).identity["model.architecture"]

    assert shape_with() == shape_with("model.overrides.eos_token_id=[1,0]")
    assert shape_with() != shape_with("model.overrides.rope_theta=77")


@slow
def test_a_model_whose_rope_needs_whole_heads_is_shrunk_to_fewer_of_them():
    rope = {"rope_type": "longrope", "long_factor": [2.0] * 64, "short_factor": [1.0] * 64}
    hf_config = AutoConfig.for_model(
        "phi3",
        hidden_size=3072,
        num_attention_heads=24,
        rope_parameters=rope,
        max_position_embeddings=8192,
    )
    model, _ = choose_route(hf_config, "auto")
    assert model.context_length == 4096
    assert make_miniature(hf_config, model, Shrinking()).config.hidden_size == 256


@slow
def test_an_override_reaches_the_language_model_of_a_vision_model(check, folders):
    checked = check(folders("qwen3_vl"), "model.overrides.rope_theta=77")
    assert checked.source.hf_config.text_config.rope_parameters["rope_theta"] == 77
    assert checked.source.config_values["text_config"]["rope_parameters"]["rope_theta"] == 77


@slow
def test_a_whole_run_trains_resumes_and_exports(start, folders, tmp_path):
    settings = [f"model.path={folders('gpt_oss')}", "staleness.max_lag=0", "learner.lr=1e-2"]
    finish(start(*settings, "run.steps=2"))
    run = finish(start(*settings, "run.steps=4", "learner.data_parallel=2"))
    assert_sound(run.folder)
    rows = read_jsonl(run.folder / "metrics.jsonl")
    assert [row["step"] for row in rows] == [1, 2, 3, 4]
    assert max(row["mismatch/abs_logprob_gap"] for row in rows) < 1e-4
    exported = command("export", run.folder, tmp_path / "export")
    assert exported.returncode == 0, exported.stderr
    first, final, again = (
        general.load(x).state_dict()
        for x in (folders("gpt_oss"), run.folder / "model", tmp_path / "export")
    )
    assert reference.largest_difference(final, again) == 0
    assert reference.largest_difference(final, first) > 1e-2
