"""These tests import verl's scripts for other estimators, distillation, online DPO and SFT."""

import os
from pathlib import Path

import pytest

from asyncrl.config.load import load_for
from asyncrl.config.schema import Mode
from tests.support.verl_scripts import (
    ACTOR,
    MODEL,
    PLAIN_GRPO,
    ROLLOUT,
    import_verl,
    write_training_rows,
)

ESTIMATOR = "algorithm.adv_estimator"
KL_IN_REWARD = "algorithm.use_kl_in_reward=True"
REFERENCE = "+actor_rollout_ref.ref.model.path=acme/base"
LOSS, TEACHERS = "distillation.distillation_loss", "distillation.teacher_models"
DISTIL = f"distillation.enabled=True {LOSS}.loss_mode=k1 {LOSS}.use_policy_gradient=True"
ONE_TEACHER = f"{DISTIL} {TEACHERS}.teacher_model.model_path=acme/large"
TWO_TEACHERS = f"{DISTIL} +{TEACHERS}.a.key=openai/gsm8k +{TEACHERS}.a.model_path=acme/sums"
TWO_TEACHERS += f" +{TEACHERS}.b.key=lighteval/MATH +{TEACHERS}.b.model_path=acme/proofs"
SPIN = PLAIN_GRPO.replace("verl.trainer.main_ppo", "recipe.spin.main_spin")
SPIN = SPIN.replace("rollout.n=6", "rollout.n=2")

CARRIED_OVER = {
    f"{ESTIMATOR}=gae {ROLLOUT}.n=1 algorithm.gamma=0.99 algorithm.lam=0.9 critic.optim.lr=2e-5 "
    "critic.model.path=acme/base trainer.critic_warmup=3 critic.cliprange_value=0.2 "
    "critic.model.use_remove_padding=True critic.ppo_micro_batch_size_per_gpu=4": {
        "algo.advantage": "gae",
        "algo.gamma": 0.99,
        "algo.gae_lambda": 0.9,
        "batch.samples_per_prompt": 1,
        "critic.lr": 2e-5,
        "critic.path": "acme/base",
        "critic.warmup_steps": 2 * 4,
    },
    f"{ESTIMATOR}=gae critic.model.path=acme/small-model {MODEL}.lora_rank=8 "
    f"critic.model.lora_rank=8 {ACTOR}.optim.weight_decay=0.1 critic.optim.weight_decay=0.1": {
        "critic.path": None,
        "lora.rank": 8,
    },
    f"{ESTIMATOR}=reinforce_plus_plus algorithm.gamma=0.9 algorithm.lam=0.5 critic.optim.lr=1": {
        "algo.advantage": "reinforce_pp",
        "algo.gamma": 0.9,
        "algo.gae_lambda": 1,
    },
    f"{ESTIMATOR}=reinforce_plus_plus_baseline": {"algo.advantage": "dr_grpo", "algo.whiten": True},
    f"{ESTIMATOR}=remax {ROLLOUT}.n=1 algorithm.gamma=0.9": {"algo.advantage": "remax"},
    f"{KL_IN_REWARD} algorithm.kl_penalty=kl algorithm.kl_ctrl.type=fixed {REFERENCE}": {
        "algo.kl_reward_coef": 0.01,
        "algo.reference": "acme/base",
    },
    f"{KL_IN_REWARD} {REFERENCE} {MODEL}.lora_rank=8": {"algo.reference": None},
    REFERENCE: {"algo.reference": None},
    f"{ONE_TEACHER} {LOSS}.distillation_loss_coef=0.5 distillation.nnodes=1 "
    f"distillation.n_gpus_per_node=4 {TEACHERS}.teacher_model.inference.name=vllm": {
        "algo.advantage": "grpo",
        "algo.teacher": "acme/large",
        "algo.teacher_coef": 0.5,
        "teacher.replicas": 2,
        "teacher.tensor_parallel": 2,
        "run.launcher": "ray",
    },
    f"{ONE_TEACHER} {LOSS}.use_task_rewards=False {LOSS}.distillation_loss_coef=0.5 {ROLLOUT}.n=1 "
    f"{LOSS}.clip_ratio_high=0.3 {ACTOR}.clip_ratio_high=0.4 {ACTOR}.use_kl_loss=True": {
        "algo.advantage": "none",
        "algo.clip_high": 0.3,
        "algo.kl_coef": 0,
        "algo.teacher_coef": 1,
    },
    f"{ONE_TEACHER} {LOSS}.use_task_rewards=False {LOSS}.use_policy_gradient=False "
    f"{LOSS}.loss_mode=k2": {"algo.loss": "pg", "algo.teacher": "acme/large"},
}


@pytest.mark.parametrize(("overrides", "settings"), CARRIED_OVER.items())
def test_an_objective_is_carried_over(cli, overrides, settings):
    imported = import_verl(cli, overrides)
    assert imported.mark == ""
    assert {key: imported.config.value_of(key) for key in settings} == settings


def test_verls_default_is_gae(cli):
    imported = import_verl(cli, script=PLAIN_GRPO.replace(f"{ESTIMATOR}=grpo", ""))
    assert (imported.mark, imported.config.algo.advantage) == ("", "gae")
    assert "over its batch of 4 updates" in imported.errors
    assert "nothing is clipped" in imported.errors


@pytest.mark.parametrize(
    ("overrides", "feature"),
    [
        (f"{ESTIMATOR}=gae {ACTOR}.optim.weight_decay=0.1", "is 0.01 and the actor's is 0.1"),
        (f"{ESTIMATOR}=gae {MODEL}.lora_rank=8", "critic.model.lora_rank is 0"),
        (f"{ESTIMATOR}=gae critic.ppo_mini_batch_size=8", "is 8 and the actor's is 4"),
        (f"{ESTIMATOR}=gae critic.ppo_epochs=2", "several passes"),
        (f"{ESTIMATOR}=gae {ACTOR}.loss_agg_mode=seq-mean-token-mean", "mean over tokens"),
        (f"{ESTIMATOR}=gae critic.optim.lr=$RATE", "variable RATE"),
        ("trainer.critic_warmup=5", "a warm-up without a critic"),
        (f"{KL_IN_REWARD} algorithm.kl_penalty=low_var_kl", "other than k1"),
        (f"{KL_IN_REWARD} algorithm.kl_ctrl.type=adaptive", "adaptive coefficient"),
        (f"{ONE_TEACHER} {LOSS}.loss_mode=forward_kl_topk", "has forward_kl_topk"),
        (f"{ONE_TEACHER} {LOSS}.use_policy_gradient=False", "has k1 with False"),
        (f"{ONE_TEACHER} {LOSS}.loss_max_clamp=10", "a clamp on the log-ratio"),
        (f"{DISTIL} {LOSS}.use_task_rewards=False", "Set algo.teacher"),
        (TWO_TEACHERS, "acme/proofs for lighteval/MATH"),
    ],
)
def test_what_differs_is_marked(cli, overrides, feature):
    assert feature in import_verl(cli, overrides).mark


def test_each_file_gets_the_teacher_of_its_rows(cli):
    write_training_rows("lighteval/MATH")
    os.rename("train.parquet", "proofs.parquet")
    write_training_rows("openai/gsm8k")
    imported = import_verl(cli, TWO_TEACHERS, "data.train_files=[train.parquet,proofs.parquet]")
    teachers = [source.teacher for source in imported.config.data.train]
    assert (imported.mark, teachers) == ("", ["acme/sums", "acme/proofs"])
    assert "on 4 more GPUs" in imported.errors


def test_a_reward_of_plus_or_minus_one_keeps_its_scale_beside_a_kl(cli):
    write_training_rows("math_dapo")
    assert import_verl(cli, KL_IN_REWARD).config.reward.fn[0].weight == 2
    assert "that offset" in import_verl(cli, f"{ESTIMATOR}=gae algorithm.gamma=0.9").mark


def test_the_spin_recipe_becomes_online_dpo(cli):
    fixed = "trainer.ref_update_freq=-1"
    imported = import_verl(cli, fixed, f"{ACTOR}.dpo_beta=0.3", script=SPIN)
    config, method = imported.config, imported.config.algo.method
    assert (imported.mark, method.loss, method.preference_beta) == ("", "dpo", 0.3)
    assert (config.batch.prompts, config.staleness.publish_every) == (16, 1)
    ipo = import_verl(cli, fixed, "+algorithm.dpo_loss_type=ipo", script=SPIN)
    assert (ipo.mark, ipo.config.algo.loss) == ("", "ipo")
    mark = import_verl(cli, f"{ROLLOUT}.n=1 +algorithm.dpo_label_smoothing=0.1", script=SPIN).mark
    assert all(x in mark for x in ("never changes", "rollout.n=1", "dpo_label_smoothing=0.1"))


SFT = r"""cards=4
torchrun --standalone --nnodes 1 --nproc-per-node=$cards -m verl.trainer.sft_trainer \
    data.train_files=train.parquet data.val_files=test.parquet data.train_batch_size=8 \
    trainer.logger=console trainer.total_epochs=2 "$@"
"""


def test_an_sft_script_becomes_a_config_for_sft(cli):
    write_training_rows("any")
    imported = import_verl(
        cli,
        "model.path=acme/base model=hf_model engine=megatron optim=megatron optim.lr=2e-5",
        "engine.tensor_model_parallel_size=2 engine.use_mbridge=True optim.lr_decay_style=cosine",
        "optim.min_lr=2e-6 optim.lr_warmup_steps_ratio=0.2 trainer.test_freq=after_each_epoch",
        "data.messages_key=turns data.max_length=2048 data.pad_mode=no_padding",
        script=SFT,
    )
    config, learner = imported.config, imported.config.learner
    assert (imported.mark, config.model.path, config.run.steps) == ("", "acme/base", 10)
    assert (config.data.prompt_key, config.data.max_row_tokens) == ("turns", 2048)
    assert (learner.tensor_parallel, learner.data_parallel, config.eval.every_steps) == (2, 2, 5)
    assert (learner.lr, learner.warmup_steps, learner.lr_schedule) == (2e-5, 2, "cosine")
    assert "- engine.use_mbridge=True" in imported.errors
    assert load_for(Mode.SUPERVISED, "unmarked.yaml")._unused == ()
    errors = cli("import", "verl", "run.sh", "--out", "my sft.yaml")[2]
    assert errors.endswith("Next: asyncrl sft 'my sft.yaml'\n")
    assert "for asyncrl sft" in Path("my sft.yaml").read_text()


def test_the_older_sft_trainer_has_its_own_names_and_defaults(cli):
    write_training_rows("any")
    script = SFT.replace("sft_trainer", "fsdp_sft_trainer")
    given = "model.partial_pretrain=acme/base model.lora_rank=8 data.prompt_key=extra_info "
    given += "+data.prompt_dict_keys=[question] use_remove_padding=true"
    imported = import_verl(cli, given, script=script)
    data, learner = imported.config.data, imported.config.learner
    assert (imported.mark, imported.config.lora.rank, learner.ranks) == ("", 8, 4)
    assert (data.prompt_key, data.answer_key) == ("extra_info.question", "answer")
    assert (learner.lr, learner.warmup_steps, list(learner.betas)) == (1e-5, 1, [0.9, 0.95])
    chats = import_verl(cli, given, "data.multiturn.enable=true", script=script).config.data
    assert (chats.prompt_key, chats.answer_key) == ("messages", None)
    mark = import_verl(cli, given, "optim.lr_scheduler=wsd", script=script).mark
    assert "The script has optim.lr_scheduler=wsd." in mark
    write_training_rows("any", enable_thinking=True)
    assert "each row's enable_thinking" in import_verl(cli, given, script=script).mark
