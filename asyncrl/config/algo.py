"""These settings say what is learnt, and presets fill them in."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from pydantic import model_validator

from asyncrl.config.section import Section, setting

ADVANTAGES = ("grpo", "dr_grpo", "rloo")
Proximal = Literal["current", "sampler", "published", "interpolated"]
Aggregation = Literal["token_mean", "sequence_mean", "constant"]


@dataclass(frozen=True)
class LossNeeds:
    """A loss declares here what it needs. The roles read that through `algo.needs.needs_of`."""

    streams: tuple[str, ...] = ()  # the names of the streams that the loss reads
    every_response: bool = False  # a response without an advantage can have a gradient
    whole_groups: bool = False  # the loss must see all of a group's responses at once


LOSSES = {
    "pg": LossNeeds(),
    "ppo": LossNeeds(),
    "gspo": LossNeeds(),
    "cispo": LossNeeds(),
    "dppo": LossNeeds(),
}
OWN_LOSS_NEEDS = LossNeeds(every_response=True)  # nothing is known about what a user's loss does


@dataclass(frozen=True)
class Method:
    """A method holds the settings that a preset governs, with none left open."""

    advantage: str = "grpo"
    loss: str = "pg"
    proximal: Proximal = "current"
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float = 0.0
    aggregation: Aggregation = "token_mean"


USUAL_WITH_LOSS = {
    "ppo": Method(proximal="sampler", dual_clip=3.0),
    "gspo": Method(proximal="sampler", clip_low=3e-4, clip_high=4e-4, aggregation="sequence_mean"),
    "cispo": Method(proximal="sampler", clip_low=1.0),
    "dppo": Method(proximal="sampler", clip_low=0.15, clip_high=0.15),
}
PRESETS: dict[str | None, dict[str, Any]] = {
    None: {"loss": "pg"},
    "grpo": {"loss": "ppo", "aggregation": "sequence_mean"},
    "dapo": {"loss": "ppo", "clip_high": 0.28, "dual_clip": 10.0},
    "dr_grpo": {"loss": "ppo", "advantage": "dr_grpo", "aggregation": "constant"},
    "gspo": {"loss": "gspo"},
    "cispo": {"loss": "cispo"},
}


class AlgoSettings(Section):
    """The `algo` section chooses the advantage, the loss and the terms around it."""

    preset: Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo"] | None = setting(
        None,
        "choice",
        "A preset fills in whichever of `advantage`, `loss`, `proximal`, `clip_low`, `clip_high`, "
        "`dual_clip` and `aggregation` you leave unset. If no preset is set, the run uses the "
        "plain policy gradient with GRPO's advantage and a truncated importance weight.",
    )
    advantage: str | None = setting(
        None,
        "name",
        "The advantage estimator is `grpo`, `dr_grpo`, `rloo`, or your own function as "
        "`file.py:name`. If unset, it is `dr_grpo` under the preset of that name, and `grpo` "
        "otherwise.",
    )
    loss: str | None = setting(
        None,
        "name",
        "The policy loss is `pg` (the plain policy gradient), `ppo`, `gspo`, `cispo`, `dppo`, or "
        "your own function as `file.py:name`. If unset, it is the preset's loss, or `pg` without "
        "a preset.",
    )
    proximal: Proximal | None = setting(
        None,
        "choice",
        "The loss clips against this policy, which PPO calls the old policy. `current` is the "
        "policy in training, so nothing is clipped. `sampler` is the policy that sampled the "
        "token, `published` is the last published version (decoupled PPO), and `interpolated` "
        "estimates the previous version from `sampler` and `current`. If unset, it is `sampler` "
        "for the built-in losses that clip, and `current` otherwise.",
    )
    clip_low: float | None = setting(
        None,
        "number",
        "The loss clips the ratio to the proximal policy at 1 - `clip_low` from below. `dppo` "
        "limits the fall in probability instead. If unset, the value is 0.0003 for `gspo`, 1 for "
        "`cispo`, 0.15 for `dppo`, and 0.2 otherwise.",
        ge=0,
    )
    clip_high: float | None = setting(
        None,
        "number",
        "The loss clips the ratio to the proximal policy at 1 + `clip_high` from above. `dppo` "
        "limits the rise in probability instead. If unset, the value is 0.28 under the `dapo` "
        "preset, 0.0004 for `gspo`, 0.15 for `dppo`, and 0.2 otherwise.",
        ge=0,
    )
    dual_clip: float | None = setting(
        None,
        "number",
        "Where the advantage is negative, the `ppo` and `gspo` losses cap the ratio at this "
        "value, which must be above 1, or 0 for no cap. If unset, the value is 10 under the "
        "`dapo` preset, 3 for `ppo`, and 0 otherwise.",
        ge=0,
    )
    aggregation: Aggregation | None = setting(
        None,
        "choice",
        "`token_mean` averages the loss over all of a step's sampled tokens. `sequence_mean` "
        "averages within each response and then over the responses. `constant` divides the sum by "
        "the number of responses times `rollout.max_new_tokens`. If unset, it is `constant` under "
        "the `dr_grpo` preset, `sequence_mean` under the `grpo` preset or with the `gspo` loss, "
        "and `token_mean` otherwise.",
    )
    correction: Literal["token", "sequence", "band", "m2po", "none"] = setting(
        "token",
        "choice",
        "The off-policy correction weights each token's loss by the ratio of the proximal policy "
        "to the sampler. `token` truncates each token's ratio, and `sequence` truncates the "
        "product over the response. `band` masks tokens whose ratio is out of range, `m2po` masks "
        "the most extreme tokens, and `none` applies no weight.",
    )
    ratio_cap: float = setting(
        2.0,
        "number",
        "The `token` and `sequence` corrections truncate the importance weight at this value, and "
        "`band` masks tokens whose weight is above it.",
        ge=1,
    )
    ratio_floor: float = setting(
        0.5,
        "number",
        "The `band` correction masks tokens whose importance weight is below this value.",
        ge=0,
        le=1,
    )
    m2_limit: float = setting(
        0.04,
        "number",
        "The `m2po` correction masks the most extreme tokens until the mean squared log-ratio of "
        "the others is at most this value.",
        gt=0,
    )
    ess_scaled_lr: bool = setting(
        False,
        "switch",
        "Each step's learning rate is multiplied by the square root of the step's effective "
        "sample size over responses, which is the metric `ratio/ess_responses`.",
    )
    reject_beyond: float | None = setting(
        None,
        "factor",
        "A whole response is masked if the geometric mean of its tokens' importance ratios is "
        "above this factor or below its inverse. If unset, no response is rejected.",
        gt=1,
    )
    kl_coef: float = setting(
        0.0,
        "number",
        "The loss includes the KL divergence from the starting model, `model.path`, with this "
        "coefficient. A value above 0 costs a copy of the trained weights and one more forward "
        "pass.",
        ge=0,
    )
    entropy_coef: float = setting(
        0.0,
        "number",
        "The policy's entropy is subtracted from the loss with this coefficient.",
        ge=0,
    )

    @property
    def method(self) -> Method:
        """Each value is the one that is set, or else the preset's, or else the loss's usual."""
        chosen = PRESETS[self.preset] | self.model_dump(
            include=set(vars(Method())), exclude_none=True
        )
        return replace(USUAL_WITH_LOSS.get(chosen["loss"], Method()), **chosen)

    @property
    def loss_needs(self) -> LossNeeds:
        return LOSSES.get(self.method.loss, OWN_LOSS_NEEDS)

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        method = self.method
        for key, known in (("advantage", ADVANTAGES), ("loss", LOSSES)):
            name = getattr(method, key)
            if name not in known and ".py:" not in name:
                raise ValueError(f"{key} is {', '.join(known)} or file.py:name, not {name}")
        if method.loss == "pg" and method.proximal != "current":
            raise ValueError(f"proximal={method.proximal} needs a loss that clips, such as ppo")
        if 0 < method.dual_clip <= 1:
            raise ValueError("dual_clip is 0 or above 1")
        if method.proximal == "sampler" and self.correction in ("sequence", "band", "m2po"):
            raise ValueError(
                f"correction={self.correction} would do nothing, because the sampler is the "
                "proximal policy. Set algo.proximal to published or interpolated"
            )
        return self
