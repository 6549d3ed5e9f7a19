"""This module converts verl's advantage, loss and optimizer into our settings."""

from asyncrl.commands.verl.conversion import Conversion
from asyncrl.commands.verl.correction import convert_correction
from asyncrl.commands.verl.critic import convert_critic
from asyncrl.commands.verl.distillation import convert_distillation, convert_distillation_alone
from asyncrl.commands.verl.entry import VerlTrainer
from asyncrl.commands.verl.overrides import ACTOR, MODEL, ROLLOUT, Overrides
from asyncrl.commands.verl.spin import convert_spin
from asyncrl.config.algo import GROUP_ADVANTAGES, RETURN_ADVANTAGES

ADVANTAGES = {
    "gae": "gae",
    "grpo": "grpo",
    "grpo_vectorized": "grpo",
    "rloo": "rloo",
    "rloo_vectorized": "rloo",
    "reinforce_plus_plus": "reinforce_pp",
    "reinforce_plus_plus_baseline": "dr_grpo",  # with whitening
    "remax": "remax",
}
LOSSES = {
    "vanilla": "ppo",
    "bypass_mode": "ppo",
    "gspo": "gspo",
    "cispo": "cispo",
    "dppo_tv": "dppo",
    "gpg": "pg",
}
AGGREGATIONS = {
    "token-mean": "token_mean",
    "seq-mean-token-mean": "sequence_mean",
    "seq-mean-token-sum-norm": "constant",
    "seq-mean-token-sum": "constant",
}
ADAM_EPS = 1e-8


def convert_algorithm(given: Overrides, result: Conversion, trainer: VerlTrainer) -> None:
    """Set the `algo` and `critic` sections, and the optimizer apart from its learning rate."""
    if trainer.is_spin:
        convert_spin(given, result)
        _convert_reference(given, result)
        return convert_optimizer(given, result, trainer)
    result.set("batch.samples_per_prompt", given.whole(f"{ROLLOUT}.n", default=1))
    if convert_distillation(given, result):
        convert_distillation_alone(given, result)
    else:
        _convert_advantage(given, result)
        convert_critic(given, result)
        _convert_loss(given, result)
        _convert_kl(given, result)
    _convert_reference(given, result)
    convert_correction(given, result, trainer)
    convert_optimizer(given, result, trainer, _convert_aggregation(given, result))


def _convert_advantage(given: Overrides, result: Conversion) -> None:
    key = "algorithm.adv_estimator"
    advantage = given.choice(key, among=ADVANTAGES, default="gae")
    if key in given.left:  # The estimator is reported, and its other keys may have an effect.
        return
    if advantage == "dr_grpo":
        result.set("algo.whiten", True)
    if advantage != "grpo":
        given.ignore("algorithm.norm_adv_by_std_in_grpo")
    elif not given.switch("algorithm.norm_adv_by_std_in_grpo", default=True):
        advantage = "dr_grpo"
    result.set("algo.advantage", advantage)
    if advantage in RETURN_ADVANTAGES:
        result.set("algo.gamma", given.number("algorithm.gamma"))
    if advantage == "gae":
        result.set("algo.gae_lambda", given.number("algorithm.lam"))
    given.ignore("algorithm.gamma", "algorithm.lam")
    is_single = result.get("batch.samples_per_prompt") == 1 and f"{ROLLOUT}.n" not in given.left
    if is_single and advantage in GROUP_ADVANTAGES:
        result.mark(
            "With one response to a prompt (rollout.n), verl takes the reward itself as the "
            "advantage, and here every advantage would be 0. Raise batch.samples_per_prompt."
        )
    updates = result.get("staleness.publish_every")
    if updates > 1 and result.get("algo.whiten", advantage in RETURN_ADVANTAGES):
        result.note(
            f"verl whitens the advantages over its batch of {updates} updates. Here they are "
            "whitened over each update."
        )


def _convert_loss(given: Overrides, result: Conversion) -> None:
    loss = given.choice(f"{ACTOR}.policy_loss.loss_mode", among=LOSSES, default="ppo")
    clip = given.number(f"{ACTOR}.clip_ratio", default=0.2)
    result.set("algo.loss", loss)
    for side in ("low", "high"):
        result.set(f"algo.clip_{side}", given.number(f"{ACTOR}.clip_ratio_{side}", default=clip))
    if loss == "ppo":
        result.set("algo.dual_clip", given.number(f"{ACTOR}.clip_ratio_c"))
    elif loss == "dppo":
        cap = given.number(f"{ACTOR}.clip_ratio_c", default=3)
        result.note(f"verl caps DPPO's ratio at clip_ratio_c {cap:g}, and the dppo loss does not.")
    else:
        given.ignore(f"{ACTOR}.clip_ratio_c")
    if f"{ACTOR}.policy_loss.loss_mode" not in given.left:
        others = ("clip_cov_*", "kl_cov_ratio", "ppo_kl_coef", "dro_beta")
        given.ignore(f"{ACTOR}.tau_*", *(f"{ACTOR}.policy_loss.{name}" for name in others))
    result.set("algo.entropy_coef", given.number(f"{ACTOR}.entropy_coeff") or None)


def _convert_kl(given: Overrides, result: Conversion) -> None:
    is_on = given.switch(f"{ACTOR}.use_kl_loss")
    if is_on and (weight := given.number(f"{ACTOR}.kl_loss_coef", default=0.001)):
        result.set("algo.kl_coef", weight)
        given.take_if(f"{ACTOR}.kl_loss_type", "low_var_kl", "k3")
    else:
        given.ignore(f"{ACTOR}.kl_loss_*")
    is_on = given.switch("algorithm.use_kl_in_reward")
    if is_on and (weight := given.number("algorithm.kl_ctrl.kl_coef", default=0.001)):
        result.set("algo.kl_reward_coef", weight)
        given.take_if("algorithm.kl_penalty", "kl", "k1")
        given.take_if("algorithm.kl_ctrl.type", "fixed")
        if "algorithm.kl_ctrl.type" not in given.left:
            given.ignore("algorithm.kl_ctrl.horizon", "algorithm.kl_ctrl.target_kl")
    elif "algorithm.use_kl_in_reward" not in given.left:
        given.ignore("algorithm.kl_ctrl.*", "algorithm.kl_penalty")


def _convert_reference(given: Overrides, result: Conversion) -> None:
    """With LoRA, verl's reference is the model without its adapters, whatever path is given."""
    has_kl = result.get("algo.kl_coef") or result.get("algo.kl_reward_coef")
    if result.get("lora.rank") or not (has_kl or result.get("algo.preference_beta")):
        return given.ignore("actor_rollout_ref.ref.model.*")
    path = given.text("actor_rollout_ref.ref.model.path")
    result.set("algo.reference", None if path == given.peek(f"{MODEL}.path") else path)


def _convert_aggregation(given: Overrides, result: Conversion) -> float:
    """Set the aggregation, and return how many times as large verl's loss is as ours."""
    key, longest = f"{ACTOR}.loss_agg_mode", result.get("rollout.max_new_tokens")
    result.set("algo.aggregation", given.choice(key, among=AGGREGATIONS, default="token_mean"))
    if given.peek(key) == "seq-mean-token-sum-norm":
        return float(longest / given.whole(f"{ACTOR}.loss_scale_factor", default=longest))
    given.ignore(f"{ACTOR}.loss_scale_factor")
    return float(longest if given.peek(key) == "seq-mean-token-sum" else 1)


def convert_optimizer(
    given: Overrides, result: Conversion, trainer: VerlTrainer, loss_scale: float = 1.0
) -> None:
    """Set AdamW and the gradient's clip, for a loss that is `loss_scale` times ours in verl."""
    optim = f"{ACTOR}.optim"
    more = f"{optim}.override_optimizer_config"
    decay = given.number(f"{optim}.weight_decay", default=0.01)
    norm = given.number(f"{optim}.clip_grad", f"{ACTOR}.grad_clip", default=1.0)
    eps = given.number(f"{more}.adam_eps", f"{more}.eps", default=ADAM_EPS) / loss_scale
    result.set("learner.betas", given.take(f"{optim}.betas"))
    result.set("learner.weight_decay", decay)
    result.set("learner.max_grad_norm", norm / loss_scale)
    result.pass_to_megatron({"adam_eps": eps if eps != ADAM_EPS else None})
    if decay and not trainer.is_megatron:
        result.note("Weight decay skips norms and biases here, and in verl's FSDP it does not.")
    if loss_scale != 1:
        result.note(
            f"verl's loss is {loss_scale:g} times that of aggregation=constant. max_grad_norm and "
            "adam_eps are divided by as much, which gives the same updates."
        )
