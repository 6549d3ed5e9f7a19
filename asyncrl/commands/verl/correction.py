"""This module converts verl's rollout correction: its importance weights and rejection sampling."""

import math
import re

from asyncrl.commands.verl.conversion import Conversion
from asyncrl.commands.verl.entry import VerlTrainer
from asyncrl.commands.verl.keys import CORRECTION
from asyncrl.commands.verl.overrides import ACTOR, Overrides

BOUNDS = re.compile(r"(\d{0,9}\.?\d{1,9})_(\d{0,9}\.?\d{1,9})")
NEARLY_SYMMETRIC = 0.1  # the share by which the logarithms of two bounds may differ in size


def convert_correction(given: Overrides, result: Conversion, trainer: VerlTrainer) -> None:
    """Set the proximal policy, the importance weight and the masks."""
    is_usual = trainer.kind in ("fully_async", "one_step_off")
    is_bypassed = given.switch(f"{CORRECTION}.bypass_mode", default=is_usual)
    if not is_bypassed:
        given.ignore(f"{CORRECTION}.loss_type")
    elif given.take_if(f"{CORRECTION}.loss_type", "reinforce"):
        result.set("algo.loss", "pg")
    proximal = "sampler" if is_bypassed else "published"
    result.set("algo.proximal", "current" if result.get("algo.loss") == "pg" else proximal)
    if result.get("algo.proximal") == "sampler":  # the clipped ratio is the weight already
        given.ignore(f"{CORRECTION}.rollout_is*")
    else:
        _convert_weight(given, result)
    _convert_rejection(given, result)


def _convert_weight(given: Overrides, result: Conversion) -> None:
    level, threshold = f"{CORRECTION}.rollout_is", f"{CORRECTION}.rollout_is_threshold"
    correction = given.choice(level, among={"token": "token", "sequence": "sequence"})
    result.set("algo.correction", correction or "none")
    band = BOUNDS.fullmatch(str(given.peek(threshold)))
    if correction is None:
        given.ignore(f"{level}_*")
        given.take_if(f"{ACTOR}.tis_imp_ratio_cap", -1)
        if cap := given.number(f"{ACTOR}.tis_imp_ratio_cap"):  # the name in older releases
            result.set("algo.correction", "token")
            result.set("algo.ratio_cap", cap)
    elif band is None:
        result.set("algo.ratio_cap", given.number(threshold, default=2.0))
    elif correction == "token":
        given.take(threshold)
        _set_band(result, float(band[1]), float(band[2]))


def _convert_rejection(given: Overrides, result: Conversion) -> None:
    key = f"{CORRECTION}.rollout_rs"
    if key not in given.left or given.take_if(key, None):
        return given.ignore(f"{key}_*")
    mode, bounds = given.peek(key), _bounds(given, f"{key}_threshold")
    if bounds is None:
        return
    low, high = bounds
    if mode in ("seq_mean_k1", "geometric"):
        if not math.isclose(-math.log(low), math.log(high), rel_tol=NEARLY_SYMMETRIC):
            return
        result.set("algo.reject_beyond", high)
        result.note(
            f"reject_beyond masks responses outside {1 / high:.6g} to {high:g}, and verl those "
            f"outside {low:.6g} to {high:g}. Masked tokens still count in the loss's divisor here."
        )
    elif mode == "token_k1" and _is_weighted_up_to(result, 1 / low):
        _set_band(result, 1 / high, 1 / low)  # verl bounds the inverse of our ratio
        result.note(
            "correction=band masks the tokens that verl's token_k1 rejects. Masked tokens still "
            "count in the loss's divisor here."
        )
    else:
        return
    given.remove(key, f"{key}_threshold", f"{key}_threshold_lower")


def _bounds(given: Overrides, key: str) -> tuple[float, float] | None:
    """Read `low_high`, or an upper bound alone. Return None unless 1 lies between the two."""
    value, lower = given.peek(key), given.peek(f"{key}_lower")
    if found := BOUNDS.fullmatch(str(value)):
        low, high = float(found[1]), float(found[2])
    elif re.fullmatch(r"[1-9]\d{0,8}(\.\d+)?", str(value)):
        high = float(value)
        low = lower if isinstance(lower, float) else 1 / high
    else:
        return None
    return (low, high) if 0 < low < 1 < high and not given.is_unknown(f"{key}_lower") else None


def _is_weighted_up_to(result: Conversion, ratio: float) -> bool:
    """Return whether tokens up to this ratio have it as their weight, as they do in a band."""
    return result.get("algo.correction") == "token" and result.get("algo.ratio_cap") >= ratio


def _set_band(result: Conversion, floor: float, cap: float) -> None:
    result.set("algo.correction", "band")
    result.set("algo.ratio_floor", floor)
    result.set("algo.ratio_cap", cap)
