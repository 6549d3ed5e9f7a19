"""This module converts the objective of verl's SPIN recipe, which is online DPO."""

from asyncrl.commands.verl.conversion import Conversion
from asyncrl.commands.verl.overrides import ACTOR, ROLLOUT, Overrides

LOSSES = {"sigmoid": "dpo", "ipo": "ipo"}
# The recipe accepts these keys of the PPO trainer, and never reads them.
UNREAD = ("clip_ratio*", "policy_loss.*", "*kl_loss*", "entropy_coeff", "loss_*", "ppo_epochs")


def convert_spin(given: Overrides, result: Conversion) -> None:
    """Set a preference loss and its groups."""
    samples = given.whole(f"{ROLLOUT}.n", default=2)
    result.set("batch.samples_per_prompt", max(samples, 2))
    result.set("algo.loss", given.choice("algorithm.dpo_loss_type", among=LOSSES, default="dpo"))
    result.set("algo.preference_beta", given.number(f"{ACTOR}.dpo_beta", default=0.1))
    result.note(
        "A pair with equal rewards is left out here, and verl prefers its first response. The "
        "beta is actor.dpo_beta, as in the recipe."
    )
    if samples != 2:
        result.mark(
            f"The script has rollout.n={samples}, and verl pairs neighbouring responses. Here a "
            "prompt has at least two, and its best response is paired with its worst."
        )
    if (period := given.whole("trainer.ref_update_freq", default=1, least=-1)) > 0:
        result.mark(
            f"verl replaces the reference with the policy every {period} steps "
            "(trainer.ref_update_freq, by default 1), and here the reference never changes."
        )
    given.ignore(*(f"{ACTOR}.{name}" for name in UNREAD), "critic.*", "algorithm.dpo_beta")
    given.ignore("algorithm.*kl_*", "algorithm.adv_estimator", "algorithm.gamma", "algorithm.lam")
    given.ignore("algorithm.filter_groups.*", "algorithm.rollout_correction.*")
