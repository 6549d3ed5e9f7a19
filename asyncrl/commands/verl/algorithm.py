"""This module converts verl's loss, advantage and correction into `algo` settings."""

import re
from typing import Any

from asyncrl.commands.verl.overrides import Overrides

ACTOR = "actor_rollout_ref.actor"
CORRECTION = "algorithm.rollout_correction"
LOSSES = {"vanilla": "ppo", "gspo": "gspo", "cispo": "cispo", "dppo_tv": "dppo"}
AGGREGATIONS = {
    "token-mean": "token_mean",
    "seq-mean-token-mean": "sequence_mean",
    "seq-mean-token-sum-norm": "constant",
}


def algo_settings(given: Overrides, is_fully_async: bool) -> dict[str, Any]:
    """Return the `algo` section for these overrides. Those that we lack stay in `given.left`."""
    advantage = _choose(given, "algorithm.adv_estimator", {"grpo": "grpo", "rloo": "rloo"})
    if not given.take("algorithm.norm_adv_by_std_in_grpo", default=True) and advantage != "rloo":
        advantage = "dr_grpo"
    clip = given.take(f"{ACTOR}.clip_ratio", default=0.2)
    settings = {
        "advantage": advantage,
        "loss": _choose(given, f"{ACTOR}.policy_loss.loss_mode", LOSSES) or "ppo",
        "clip_low": given.take(f"{ACTOR}.clip_ratio_low", default=clip),
        "clip_high": given.take(f"{ACTOR}.clip_ratio_high", default=clip),
        "dual_clip": given.take(f"{ACTOR}.clip_ratio_c"),
        "aggregation": _choose(given, f"{ACTOR}.loss_agg_mode", AGGREGATIONS) or "token_mean",
        "entropy_coef": given.take(f"{ACTOR}.entropy_coeff") or None,
    }
    kl_coef = given.take(f"{ACTOR}.kl_loss_coef", default=0.001)
    given.take_if(f"{ACTOR}.kl_loss_type", "low_var_kl", "k3")
    if given.take(f"{ACTOR}.use_kl_loss"):
        settings["kl_coef"] = kl_coef
    if given.take(f"{CORRECTION}.bypass_mode", default=is_fully_async):
        return settings | {"proximal": "sampler"}
    return settings | {"proximal": "published"} | _correction(given)


def _correction(given: Overrides) -> dict[str, Any]:
    level, threshold = f"{CORRECTION}.rollout_is", f"{CORRECTION}.rollout_is_threshold"
    if band := re.fullmatch(r"['\"]?(\d*\.?\d+)_(\d*\.?\d+)['\"]?", given.left.get(threshold, "")):
        if not given.take_if(level, "token"):
            return {"correction": "none"}
        given.take(threshold)
        return {"correction": "band", "ratio_floor": float(band[1]), "ratio_cap": float(band[2])}
    correction = _choose(given, level, {"token": "token", "sequence": "sequence"}) or "none"
    return {"correction": correction, "ratio_cap": given.take_number(threshold, kind=float)}


def _choose(given: Overrides, key: str, ours_by_theirs: dict[str, str]) -> str | None:
    for theirs, ours in ours_by_theirs.items():
        if given.take_if(key, theirs):
            return ours
    return None
