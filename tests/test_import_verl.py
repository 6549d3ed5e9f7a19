"""These tests turn verl launch scripts into configs, and mark those that would differ."""

import json
import random
import shutil
from types import SimpleNamespace

import pytest
import yaml

from asyncrl import load_config
from asyncrl.commands.verl import overrides as verl_overrides
from asyncrl.commands.verl.convert import convert
from asyncrl.commands.verl.render import config_text, report_lines, warning_lines
from asyncrl.errors import ConfigError
from asyncrl.tasks.rewards import rules
from tests.support.verl_scripts import (
    ACTOR,
    MODEL,
    PLAIN_GRPO,
    ROLLOUT,
    import_verl,
    without_mark,
    write_training_rows,
)

CORRECTION = "algorithm.rollout_correction"
MEGATRON = f"{ACTOR}.megatron"
BUFFER = "+reward.reward_kwargs.overlong_buffer_cfg"
OVERLONG = f"reward.reward_manager.name=dapo {BUFFER}.enable=True {BUFFER}.len=400"
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}
RECOMPUTE |= {"recompute_num_layers": 1}
FULLY_ASYNC = r"""#!/usr/bin/env bash
set -xeuo pipefail
touch was-run
HOME_DIR=${HOME_DIR:-"/data/my runs"}
length=$((1024 * 28))
mini=32
if [ "$mini" -gt 8 ]; then batches=4; else batches=1; fi
name="run-$(touch was-run)"
ASYNC=(
    async_training.require_batches=${batches}  # a comment
    async_training.trigger_parameter_sync_step=4
)
ASYNC+=(async_training.staleness_threshold=0.5)
python -m verl.experimental.fully_async_policy.fully_async_main \
    data.train_files="['$HOME_DIR/dapo-a.parquet', '$HOME_DIR/b.parquet']" \
    data.val_files="${HOME_DIR}/aime.parquet" \
    data.max_response_length=$length \
    actor_rollout_ref.model.path=Qwen/Qwen2.5-Math-7B \
    +actor_rollout_ref.model.override_config.max_position_embeddings=32768 \
    actor_rollout_ref.actor.ppo_mini_batch_size=${mini} \
    actor_rollout_ref.actor.optim.lr=1e-6 \
    actor_rollout_ref.actor.use_kl_loss=False \
    actor_rollout_ref.actor.clip_ratio_high=0.28 \
    actor_rollout_ref.rollout.n=16 \
    algorithm.adv_estimator=grpo reward.reward_manager.name=dapo \
    actor_rollout_ref.rollout.tensor_model_parallel_size=4 \
    +reward.reward_kwargs.overlong_buffer_cfg.enable=True \
    +reward.reward_kwargs.overlong_buffer_cfg.len=$((length / 7)) \
    trainer.default_local_dir="$name" \
    trainer.logger=['console','wandb'] \
    trainer.test_freq=20 trainer.nnodes=4 rollout.nnodes=4 \
    rollout.total_rollout_steps=$(((512 * 400))) \
    "${ASYNC[@]}" "$@" 2>&1 | tee log
"""


def test_a_plain_grpo_script_is_not_marked(cli):
    write_training_rows("openai/gsm8k")
    imported = import_verl(cli)
    config, method = imported.config, imported.config.algo.method
    assert (imported.mark, "unconverted" in imported.text + imported.errors) == ("", False)
    assert (method.advantage, method.loss, method.proximal) == ("grpo", "ppo", "published")
    assert (config.run.steps, config.staleness.publish_every) == (3 * 2 * 4, 4)
    assert (config.reward.fn, config.algo.kl_coef, config.learner.ranks) == ("math", 0, 4)
    harmless, idle = imported.errors.split("Not carried over")[1:]
    assert "trainer.experiment_name=sums_$(date +%F_%H)" in harmless
    assert f"{ACTOR}.kl_loss_type=mse" in idle


def test_a_fully_async_script(cli, tmp_path):
    imported = import_verl(cli, "trainer.save_freq=5", script=FULLY_ASYNC)
    config, method = imported.config, imported.config.algo.method
    assert (imported.mark, (tmp_path / "was-run").exists()) == ("", False)
    assert (config.staleness.publish_every, config.staleness.max_lag) == (16, 23)
    assert (config.staleness.lead, config.run.steps) == (23, 6400)
    assert (config.batch.prompts, config.batch.samples_per_prompt) == (32, 16)
    assert (config.eval.every_steps, config.checkpoint.every_steps) == (320, 80)
    assert (config.rollout.max_new_tokens, config.rollout.replicas) == (28672, 8)
    assert (config.learner.lr, config.learner.ranks) == (1e-6, 32)
    assert config.data.train[1].path == "/data/my runs/b.parquet"
    assert config.model.overrides == {"max_position_embeddings": 32768}
    assert config.reward.fn[1].args == {"buffer": 4096, "factor": 1.0}
    assert "require_batches 4 x trigger_parameter_sync_step 4 = 16" in imported.errors
    assert (method.loss, method.proximal, method.clip_high) == ("ppo", "sampler", 0.28)


@pytest.mark.parametrize(
    ("old", "new", "feature"),
    [
        ("verl.trainer.main_ppo", "verl.trainer.main_generation", "without training"),
        ("verl.trainer.main_ppo", "recipe.selfplay.main_selfplay", "recipe.selfplay.main_selfplay"),
        ("-m verl.trainer.main_ppo", "tools/my_trainer.py", "tools.my_trainer"),
        ("main_ppo", "main_ppo --config-path /mine --config-name=agents", "agents in /mine"),
        ("adv_estimator=grpo", "adv_estimator=opo", "advantage estimator"),
        ("rollout.n=6", "rollout.n=1", "every advantage would be 0"),
        ("top_p=1.0", "top_p=0.9", "top-p"),
        ('"$@"', f"{ROLLOUT}.multi_turn.tool_config_path=tools.yaml", "env.mcp"),
        ('"$@"', f"{ROLLOUT}.multi_turn.interaction_config_path=a.yaml", "reset and step"),
        ('"$@"', f"{ROLLOUT}.agent.agent_loop_config_path=a.yaml", "env.agent if"),
        ('"$@"', f"{ROLLOUT}.agent.default_agent_loop=tool_agent", "tools"),
        ('"$@"', "data.video_key=videos", "videos"),
        ('"$@"', f"{ACTOR}.use_kl_loss=True", "KL estimators"),
        ('"$@"', f"{ACTOR}.ppo_epochs=2", "several passes"),
        ('"$@"', f"{ACTOR}.policy_loss.loss_mode=sapo", "policy loss"),
        ('"$@"', f"{MODEL}.lora_rank=8 {MODEL}.target_modules=[q_proj]", "choice of modules"),
        ('"$@"', f"{CORRECTION}.rollout_rs=seq_max_k2", "rejection sampling"),
        ('"$@"', f"{BUFFER}.enable=True {BUFFER}.len=9", "only with the dapo reward manager"),
        ('"$@"', f"{ACTOR}.optim.lr_scheduler_type=cosine", "depends on the run's length"),
        ('"$@"', "data.sampler.class_path=mine.py", "rewrite yours for data.sampler"),
        ('"$@"', "+algorithm.brand_new=1", "algorithm.brand_new=1"),
        ('"$@"', "$MORE_ARGS", "variable MORE_ARGS"),
        ('"$@"', f"{MODEL}.lora.rank=$RANK", "variable RANK"),
        ('"$@"', "reward.reward_model.enable=$JUDGED", "variable JUDGED"),
        ('"$@"', f"{ROLLOUT}.tensor_model_parallel_size=$SPLIT", "variable SPLIT"),
    ],
)
def test_another_experiment_is_marked_with_the_features_name(cli, old, new, feature):
    assert feature in import_verl(cli, script=PLAIN_GRPO.replace(old, new)).mark


@pytest.mark.parametrize(
    ("source", "columns", "feature"),
    [
        ("taco", {}, "data_source taco"),
        ("openai/gsm8k", {"videos": ["a.mp4"]}, "videos"),
        ("openai/gsm8k", {"agent_name": "tool_agent"}, "tools"),
    ],
)
def test_what_only_the_data_shows_is_marked(cli, source, columns, feature):
    write_training_rows(source, **columns)
    assert feature in import_verl(cli).mark


def test_images_and_a_frozen_vision_tower_carry_over(cli):
    write_training_rows("openai/gsm8k", figures=["a.png"])
    words = ["data.image_key=figures", "+data.mm_processor_kwargs.size.longest_edge=4096"]
    imported = import_verl(cli, *words, f"{ACTOR}.freeze_vision_tower=True")
    assert not imported.mark and imported.config.learner.freeze_vision
    data = imported.config.data
    assert (data.image_key, data.image_args) == ("figures", {"size": {"longest_edge": 4096}})
    assert import_verl(cli, "data.image_key=images").config.data.image_key is None
    encoder = f"+{MEGATRON}.override_transformer_config.freeze_vision_model=True"
    assert "freezes only one" in import_verl(cli, encoder).mark


def test_the_mark_comes_first_and_stops_check_and_train(cli, tmp_path, monkeypatch):
    imported = import_verl(cli, "algorithm.adv_estimator=opo")
    assert next(iter(yaml.safe_load(imported.text))) == "unconverted"
    assert imported.text.startswith("# NOT THE SAME") and imported.errors.startswith("NOT THE SAME")
    (tmp_path / "c.yaml").write_text(imported.text)
    (tmp_path / "on-top.yaml").write_text("base: c.yaml\nrun: {steps: 1}")
    for command in ("check", "train"):
        for file in ("c.yaml", "on-top.yaml"):
            code, _, errors = cli(command, file, "unconverted=null")
            assert (code, "=opo" in errors, "delete the key" in errors) == (2, True, True)
    with pytest.raises(ConfigError, match="marked as unconverted"):
        load_config(imported.config.model_dump() | {"unconverted": []})
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    errors = cli("import", "verl", "run.sh")[2]
    assert ("=opo" in errors, "Converted from verl" in errors) == (True, False)


CARRIED_OVER = {
    f"{MODEL}.lora_rank=64 {MODEL}.target_modules=all-linear": {"lora.rank": 64, "lora.alpha": 16},
    f"{MODEL}.lora.rank=8 {MODEL}.lora.merge=True": {"lora.rank": 8, "lora.alpha": 32},
    f"{MODEL}.lora_rank=8 {MODEL}.lora_adapter_path=sft/lora": {"model.path": "sft/lora"},
    f"{CORRECTION}.rollout_rs=seq_mean_k1 {CORRECTION}.rollout_rs_threshold=0.99_1.01": {
        "algo.reject_beyond": 1.01
    },
    f"{CORRECTION}.rollout_is=token {CORRECTION}.rollout_is_threshold=5 "
    f"{CORRECTION}.rollout_rs=token_k1 {CORRECTION}.rollout_rs_threshold=0.25_2.0": {
        "algo.correction": "band",
        "algo.ratio_floor": 0.5,
        "algo.ratio_cap": 4,
    },
    f"{CORRECTION}.rollout_is=sequence {CORRECTION}.bypass_mode=true "
    f"{CORRECTION}.loss_type=reinforce": {"algo.loss": "pg", "algo.correction": "sequence"},
    f"{MEGATRON}.router_replay.mode=R3 {ROLLOUT}.enable_rollout_routing_replay=True": {
        "learner.replay_routing": True
    },
    "trainer.logger=[console,wandb,tensorboard,mlflow] trainer.project_name=sums": {
        "log.wandb_project": "sums",
        "log.tensorboard": True,
    },
    f"algorithm.norm_adv_by_std_in_grpo=False {ACTOR}.use_kl_loss=True {ACTOR}.kl_loss_type=k3": {
        "algo.advantage": "dr_grpo",
        "algo.kl_coef": 0.001,
    },
    f"{ACTOR}.loss_agg_mode=seq-mean-token-sum": {
        "algo.aggregation": "constant",
        "learner.max_grad_norm": 1 / 1000,
    },
    f"{ACTOR}.optim.lr_scheduler_type=cosine {ACTOR}.optim.min_lr_ratio=0.1 "
    f"{ACTOR}.optim.lr_warmup_steps_ratio=0.1 trainer.total_training_steps=50": {
        "learner.lr_schedule": "cosine",
        "learner.schedule_steps": 200,
        "learner.warmup_steps": 20,
        "learner.min_lr_ratio": 0.1,
    },
    "data.shuffle=False": {"data.shuffle": False},
    "trainer.v1.trainer_mode=colocate_async trainer.v1.sampler.max_off_policy_threshold=3": {
        "staleness.max_lag": 11,
        "staleness.lead": 7,
        "staleness.overdue": "drop",
    },
    "custom_reward_function.path=pkg://mine.scores +custom_reward_function.reward_kwargs.a.b=1": {
        "reward.fn": "mine.scores:compute_score",
        "reward.args": {"a": {"b": 1}},
    },
    "reward_model.enable=True reward_model.model.path=acme/judge": {
        "reward.fn": "model",
        "reward.args": {"path": "acme/judge"},
    },
    f"{ROLLOUT}.response_length='${{data.max_prompt_length}}'": {"rollout.max_new_tokens": 256},
    f"{ROLLOUT}.name=sglang +{ROLLOUT}.engine_kwargs.sglang.page_size=16 {ROLLOUT}.dtype=float16": {
        "rollout.sglang_args": {"page_size": 16},
        "rollout.dtype": "float16",
    },
}


@pytest.mark.parametrize(("overrides", "settings"), CARRIED_OVER.items())
def test_what_asyncrl_has_is_carried_over(cli, overrides, settings):
    imported = import_verl(cli, overrides)
    assert imported.mark == ""
    assert {key: imported.config.value_of(key) for key in settings} == settings


def test_a_batch_reward_gets_whole_groups(cli):
    imported = import_verl(
        cli, "reward_model.reward_manager=batch custom_reward_function.path=r.py"
    )
    assert (imported.mark, imported.config.reward.fn[0].batch) == ("", "group")


def test_fsdps_memory_settings_are_carried_over(cli):
    overrides = [f"{ACTOR}.ulysses_sequence_parallel_size=2", f"{ACTOR}.use_dynamic_bsz=True"]
    overrides += [f"{ACTOR}.ppo_max_token_len_per_gpu=3000"]
    learner = import_verl(
        cli, *overrides, f"{ACTOR}.fsdp_config.optimizer_offload=True"
    ).config.learner
    assert (learner.context_parallel, learner.data_parallel) == (2, 2)
    assert learner.micro_batch_tokens == 6000
    sharded = {"use_distributed_optimizer": True, "optimizer_cpu_offload": True}
    assert learner.megatron_args == RECOMPUTE | sharded


def test_megatrons_memory_settings_are_carried_over(cli):
    imported = import_verl(
        cli,
        f"model_engine=megatron {MEGATRON}.tensor_model_parallel_size=2",
        f"{MEGATRON}.expert_model_parallel_size=8 {ACTOR}.ppo_micro_batch_size_per_gpu=2",
        f"+{MEGATRON}.override_transformer_config.recompute_granularity=full",
    )
    learner = imported.config.learner
    assert (learner.ranks, learner.expert_parallel, learner.micro_batch_tokens) == (8, 8, 2512)
    sharded = {"sequence_parallel": True, "use_distributed_optimizer": True}
    assert learner.megatron_args == RECOMPUTE | sharded
    assert (imported.mark, "need 10 GPUs here, and it has 8" in imported.errors) == ("", True)


@pytest.mark.slow
def test_check_refuses_a_micro_batch_that_cannot_fit(cli, task, task_folder, tmp_path):
    folder = tmp_path / "model"
    shutil.copytree(task_folder / "model", folder, ignore=shutil.ignore_patterns("*.safetensors"))
    shape = {"model_type": "qwen2", "num_hidden_layers": 28, "hidden_size": 3584}
    shape |= {"intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
    (folder / "config.json").write_text(json.dumps(shape | {"vocab_size": 152064}))

    def check(*overrides):
        sizes = f"data.max_response_length=8192 {ACTOR}.ppo_max_token_len_per_gpu=48000"
        sizes += f" {ROLLOUT}.n=16 trainer.nnodes=2"
        import_verl(cli, f"{MODEL}.path={folder}", sizes, *overrides)
        data = [f"data.{key}={task_folder / 'data.jsonl'}" for key in ("train", "eval")]
        engine = ["rollout.engine=embedded", "rollout.tensor_parallel=1", "rollout.sglang_args={}"]
        return cli("check", "unmarked.yaml", *data, *engine, "data.prompt_key=null")

    code, _, errors = check(f"{MODEL}.enable_gradient_checkpointing=False")
    assert (code, "a micro-batch's activations" in errors) == (2, True), errors
    code, _, errors = check()
    assert code == 0, errors


def test_warm_up_counts_calls_of_the_actor(cli):
    def warmup(*overrides, script=PLAIN_GRPO):
        imported = import_verl(cli, f"{ACTOR}.optim.lr_warmup_steps=10", *overrides, script=script)
        return imported.config.learner.warmup_steps, imported.config.staleness.publish_every

    assert warmup(script=FULLY_ASYNC) == (40, 16)
    assert warmup() == (40, 4)
    assert warmup("trainer.v1.trainer_mode=separate_async") == (10, 4)


@pytest.mark.parametrize(
    ("source", "if_wrong", "limit"),
    [("math_dapo", -1, 1000), ("math_dapo", -1, 800), ("openai/gsm8k", 0, 1000)],
)
def test_rewards_differ_from_verls_by_a_constant(cli, source, if_wrong, limit):
    write_training_rows(source)
    imported = import_verl(cli, OVERLONG, f"+reward.reward_kwargs.max_resp_len={limit}")
    answer, length = imported.config.reward.terms()
    assert (imported.mark, answer.fn, length.fn) == ("", "math", "overlong")
    for is_right in (True, False):
        for tokens in (10, 500, 700, 1000):
            theirs = (1 if is_right else if_wrong) - max(0, tokens - (limit - 400)) / 400
            response = SimpleNamespace(tokens=[0] * tokens, max_new_tokens=1000)
            ours = answer.weight * is_right + rules.overlong(**length.args)(response)
            assert ours == pytest.approx(theirs - if_wrong)


def test_a_length_penalty_beside_a_reward_of_unknown_scale_is_marked(cli):
    assert "+1 or -1" in import_verl(cli, OVERLONG).mark
    write_training_rows("math_dapo", "openai/gsm8k")
    assert "+1 or -1" in import_verl(cli, OVERLONG).mark
    assert import_verl(cli).mark == ""


def test_the_filter_looks_past_the_length_penalty_only_if_verls_does(cli):
    write_training_rows("math_dapo")
    for metric, score in (("acc", "math"), ("seq_final_reward", None)):
        groups = f"algorithm.filter_groups={{enable:True,metric:{metric}}}"
        settings = import_verl(cli, OVERLONG, f"'{groups}'").config.filter
        assert (settings.keep, settings.score) == ("varied", score)


@pytest.mark.parametrize("sampling", ["", f"{ROLLOUT}.val_kwargs.do_sample=False"])
def test_evaluation_keeps_its_temperature_whatever_do_sample_says(cli, sampling):
    given = f"{ROLLOUT}.val_kwargs.temperature=1.0 {ROLLOUT}.val_kwargs.top_p=0.7"
    settings = import_verl(cli, given, sampling).config.eval
    assert (settings.temperature, settings.top_p, settings.every_steps) == (1, 0.7, 20)


def test_a_value_that_cannot_be_resolved_names_its_variable(cli, monkeypatch):
    script = "longest=$((KILO_TOKENS * 1024))\n" + PLAIN_GRPO.replace("=1000", "=$longest")
    mark = import_verl(cli, script=script).mark
    assert "data.max_response_length" in mark and "environment variable KILO_TOKENS" in mark
    monkeypatch.setenv("KILO_TOKENS", "2")
    imported = import_verl(cli, script=script)
    assert (imported.mark, imported.config.rollout.max_new_tokens) == ("", 2048)


def test_nested_keys_arithmetic_and_refused_values_do_not_reach_the_settings(cli):
    imported = import_verl(
        cli,
        f"+{MODEL}.override_config.model_config.rope_scaling.factor=4.0",
        f"+{MODEL}.override_config.rope_theta=1e6 +{MODEL}.override_config.attention_dropout=0.",
        f"'data.max_response_length=1024*8' {ROLLOUT}.temperature=0",
    )
    assert imported.config.model.overrides == {"rope_scaling": {"factor": 4}, "rope_theta": 1e6}
    arithmetic, refused = imported.mark.splitlines()
    assert "data.max_response_length=1024*8" in arithmetic and "rollout.temperature=0" in refused


def test_overrides_alone_and_a_value_that_tries_to_leave_its_comment(cli, tmp_path):
    overrides = ["data.train_batch_size=512", "trainer.total_training_steps=10"]
    overrides += ["a.b=1\nrun: 5\x1b[2J", "trainer.experiment_name=1\nrun: 5\x1b[2J"]
    code, _, report = cli("import", "verl", *overrides, "--out", "c.yaml")
    text = (tmp_path / "c.yaml").read_text()
    assert (code, "Set model.path" in report, "\x1b" in report + text) == (0, True, False)
    config = load_config(yaml.safe_load(without_mark(text)))
    assert (config.run.steps, config.staleness.publish_every) == (20, 2)
    assert cli("import", "verl", *overrides, "--out", "c.yaml")[0] == 2


USUAL_VALUES = "True True True False null 0 1 2 64 0.5 token dapo batch cosine full selective R2"
USUAL_VALUES += " seq_mean_k1 token_k1 0.5_2.0 reinforce gspo rloo megatron separate_async r.py"
ODD_VALUES = ["", "-1", "-7", "1e99", "1e-99", "1e999", "nan", "9" * 5000, "1024*8", "$((2*x))"]
ODD_VALUES += ["${a.b}", "[]", "[[1],a]", "[0.9,2]", "{a:{b:1}}", "{}", "[" * 999, "2_0.5", "0_0"]
ODD_VALUES += [
    "a\nb: c",
    "\x1b[2J",
    "\x85- x",
    "\udc80",
    "*a",
    "<<",
    "=",
    "4:00:00",
    "1e5",
    "'1e5'",
]
STARTS = [
    "algorithm.adv_estimator=grpo",
    "algorithm.adv_estimator=gae algorithm.use_kl_in_reward=True",
    "distillation.enabled=True distillation.teacher_models.teacher_model.model_path=large",
    "python -m recipe.spin.main_spin",
    "torchrun -m verl.trainer.sft_trainer",
    "torchrun -m verl.trainer.fsdp_sft_trainer",
]


def test_every_config_loads_once_its_mark_is_deleted(tmp_path, monkeypatch):
    asked, take = set(), verl_overrides.Overrides._take

    def recording_take(self, keys, *rest):
        asked.update(keys)
        return take(self, keys, *rest)

    monkeypatch.setattr(verl_overrides.Overrides, "_take", recording_take)
    asked |= {f"{MODEL}.override_config.a", f"{MODEL}.override_config.a.b", "data.image_key"}
    asked |= {
        f"{CORRECTION}.{name}" for name in ("rollout_rs", "rollout_rs_threshold", "loss_type")
    }
    chance, marked, file = random.Random(0), 0, tmp_path / "c.yaml"
    for _ in range(80):
        keys = chance.sample(sorted(asked), min(len(asked), chance.choice([3, 20, 80])))
        pools = [ODD_VALUES if chance.random() < 0.3 else USUAL_VALUES.split() for _ in keys]
        words = [f"{key}={chance.choice(pool)}" for key, pool in zip(keys, pools, strict=True)]
        result = convert([*chance.choice(STARTS).split(), *words])
        file.write_text(without_mark(config_text(result)), encoding="utf-8")
        assert load_config(file).run.device == "cuda", words
        assert "".join(warning_lines(result) + report_lines(result)).isprintable(), words
        marked += "which is left out" in " ".join(result.unconverted)
    assert len(asked) > 100 and marked > 10  # so the keys and the refusals were reached
