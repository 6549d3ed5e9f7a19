"""This module converts verl's critic, which here shares most of its settings with the policy."""

from typing import Any

from asyncrl.commands.verl.conversion import Conversion
from asyncrl.commands.verl.overrides import ACTOR, MODEL, Overrides

# verl has each of these twice. An entry gives the key's names below `actor` or `critic`, and the
# default of both.
TWICE_IN_TRAINING: dict[tuple[str, ...], Any] = {
    ("optim.weight_decay",): 0.01,
    ("optim.betas",): [0.9, 0.999],
    ("optim.clip_grad", "grad_clip"): 1.0,
    ("optim.lr_warmup_steps",): 0,
    ("optim.lr_warmup_steps_ratio",): 0,
    ("optim.warmup_style", "optim.lr_scheduler_type", "optim.lr_decay_style"): "constant",
    ("optim.min_lr_ratio",): 0,
}
TWICE_IN_MODEL = {("lora_rank", "lora.rank"): 0, ("lora_alpha",): 16, ("lora.alpha",): 32}


def convert_critic(given: Overrides, result: Conversion) -> None:
    """Set the `critic` section. Call this before the actor's unused keys are forgotten."""
    if result.get("algo.advantage") != "gae":
        return given.ignore("critic.*")
    updates = result.get("staleness.publish_every")
    given.take_if("critic.enable", True, None)
    _convert_model(given, result)
    result.set("critic.lr", given.number("critic.optim.lr", default=1e-5))
    # verl counts its batches from 1, and trains the actor in the one that critic_warmup names.
    if (first := given.whole("trainer.critic_warmup", default=0, least=0)) > 1:
        result.set("critic.warmup_steps", (first - 1) * updates)
        result.note(f"critic.warmup_steps = (critic_warmup {first} - 1) x {updates}.")
    if updates == 1:
        given.ignore("critic.cliprange_value")
    else:
        given.number("critic.cliprange_value")
        result.note(
            f"verl computes the values once for {updates} updates, and clips the critic to within "
            "cliprange_value of them. Here each update has fresh values, so nothing is clipped."
        )
    inherited = given.peek(f"{ACTOR}.loss_agg_mode", default="token-mean")
    if (aggregation := given.take("critic.loss_agg_mode", default=inherited)) != "token-mean":
        result.mark(f"The critic's loss is a mean over tokens here, and {aggregation} in verl.")
    _mark_differences(given, result)


def _convert_model(given: Overrides, result: Conversion) -> None:
    path, policy = given.text("critic.model.path"), given.peek(f"{MODEL}.path")
    given.take_if("critic.model.tokenizer_path", None, path, policy)
    if path and path != result.get("model.path"):
        result.set("critic.path", path)
    if path and path != policy:
        result.note(
            "critic.path must be a language model with the policy's shape and vocabulary, which "
            "asyncrl check tests. The critic gets a new value head."
        )


def _mark_differences(given: Overrides, result: Conversion) -> None:
    """Take the critic's keys that it shares with the policy here, and mark those that differ."""
    shared = [(ACTOR, "critic", *entry) for entry in TWICE_IN_TRAINING.items()]
    shared += [(MODEL, "critic.model", *entry) for entry in TWICE_IN_MODEL.items()]
    shared.append((ACTOR, "critic", ("ppo_mini_batch_size",), result.get("batch.prompts")))
    differences = []
    for actor, critic, names, usual in shared:
        actors = given.peek(*(f"{actor}.{name}" for name in names), default=usual)
        critics = given.take(*(f"{critic}.{name}" for name in names), default=usual)
        if actors != critics and [actors, critics] not in ([0, -1], [-1, 0]):  # Both mean none.
            differences.append(f"{critic}.{names[0]} is {critics} and the actor's is {actors}")
    if differences:
        result.mark(
            "The critic has the policy's settings here, apart from its model and learning rate. "
            f"In verl, {'; '.join(differences)}."
        )
