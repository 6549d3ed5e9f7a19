"""These settings say what is learnt, and presets fill them in."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from pydantic import model_validator

from asyncrl.config.section import Section, setting

GROUP_ADVANTAGES = ("grpo", "dr_grpo", "rloo")  # These compare the responses to one prompt.
RETURN_ADVANTAGES = ("gae", "reinforce_pp")  # The learner computes these for each token.
ADVANTAGES = (*GROUP_ADVANTAGES, *RETURN_ADVANTAGES, "remax", "none")
Proximal = Literal["current", "sampler", "published", "interpolated"]
Aggregation = Literal["token_mean", "sequence_mean", "constant"]


@dataclass(frozen=True)
class LossNeeds:
    """A loss declares here what it needs. The roles read that through `algo.needs.needs_of`."""

    streams: tuple[str, ...] = ()  # the names of the streams that the loss reads
    every_response: bool = False  # a response without an advantage can have a gradient
    whole_groups: bool = False  # the loss must see all of a group's responses at once
    pairs: bool = False  # the loss compares a preferred response with a rejected one


LOSSES = {
    "pg": LossNeeds(),
    "ppo": LossNeeds(),
    "gspo": LossNeeds(),
    "cispo": LossNeeds(),
    "dppo": LossNeeds(),
    "dpo": LossNeeds(streams=("reference_logprobs",), pairs=True),
    "ipo": LossNeeds(streams=("reference_logprobs",), pairs=True),
    "simpo": LossNeeds(pairs=True),
}
OWN_LOSS_NEEDS = LossNeeds(every_response=True)  # nothing is known about what a user's loss does


@dataclass(frozen=True)
class Method:
    """A method holds the settings that depend on the preset or the loss, with none left open."""

    advantage: str = "grpo"
    loss: str = "pg"
    proximal: Proximal = "current"
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float = 0.0
    aggregation: Aggregation = "token_mean"
    whiten: bool = False
    preference_beta: float = 0.1
    preference_margin: float = 1.0


ON_PAIRS = Method(advantage="pairs", aggregation="sequence_mean")
USUAL_WITH_LOSS = {
    "ppo": Method(proximal="sampler", dual_clip=3.0),
    "gspo": Method(proximal="sampler", clip_low=3e-4, clip_high=4e-4, aggregation="sequence_mean"),
    "cispo": Method(proximal="sampler", clip_low=1.0),
    "dppo": Method(proximal="sampler", clip_low=0.15, clip_high=0.15),
    "dpo": ON_PAIRS,
    "ipo": ON_PAIRS,
    "simpo": replace(ON_PAIRS, preference_beta=2.0),
}
# A preference loss has no advantage, ratio or importance weight, and is itself the whole objective.
NOT_FOR_PAIRS = (
    *("preset", "advantage", "whiten", "gamma", "gae_lambda", "aggregation", "proximal"),
    *("clip_low", "clip_high", "dual_clip", "correction", "reject_beyond"),
    *("ratio_cap", "ratio_floor", "m2_limit"),
    *("kl_coef", "kl_reward_coef", "entropy_coef", "teacher", "teacher_coef"),
)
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
        "The advantage estimator is `grpo`, `dr_grpo`, `rloo`, `gae` (which trains a critic), "
        "`reinforce_pp`, `remax`, or your own function as `file.py:name`. With `none`, rewards "
        "are only logged, and a teacher is the only signal. If unset, it is `dr_grpo` under the "
        "preset of that name, and `grpo` otherwise.",
    )
    loss: str | None = setting(
        None,
        "name",
        "The policy loss is `pg` (the plain policy gradient), `ppo`, `gspo`, `cispo`, `dppo`, or "
        "your own function as `file.py:name`. `dpo`, `ipo` and `simpo` train on pairs of a "
        "preferred and a rejected response. If unset, it is the preset's loss, or `pg` without "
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
        "The loss includes the KL divergence from the reference model with this coefficient. A "
        "value above 0 costs a copy of the trained weights and one more forward pass.",
        ge=0,
    )
    kl_reward_coef: float = setting(
        0.0,
        "number",
        "Each token's reward is lowered by this coefficient times the token's log-ratio of the "
        "sampler to the reference model. The penalty shares its cost with `algo.kl_coef`.",
        ge=0,
    )
    reference: str | None = setting(
        None,
        "name or path",
        "The KL terms, `dpo` and `ipo` compare the policy with this model, which must have the "
        "shape and the vocabulary of `model.path`. If unset, the reference is `model.path`.",
        min_length=1,
    )
    entropy_coef: float = setting(
        0.0,
        "number",
        "The policy's entropy is subtracted from the loss with this coefficient.",
        ge=0,
    )
    gamma: float = setting(
        1.0,
        "factor",
        "`gae` and `reinforce_pp` discount a later reward by this factor for each sampled token.",
        ge=0,
        le=1,
    )
    gae_lambda: float = setting(
        1.0,
        "factor",
        "This is the lambda of `gae`. At 1, an advantage is the return minus the critic's value. "
        "A lower value relies more on the critic.",
        ge=0,
        le=1,
    )
    whiten: bool | None = setting(
        None,
        "switch",
        "The advantages are shifted and scaled to mean 0 and variance 1 over all of a step's "
        "tokens. The policy's backward passes then start only when the step is full. If unset, "
        "`gae` and `reinforce_pp` are whitened, and other advantages are not.",
    )
    preference_beta: float | None = setting(
        None,
        "number",
        "This is the beta of `dpo` and `simpo`, and the tau of `ipo`. If unset, the value is 2 "
        "for `simpo`, and 0.1 otherwise.",
        gt=0,
    )
    preference_margin: float | None = setting(
        None,
        "number",
        "`simpo` wants a preferred response to score this much more than its rejected one. The "
        "paper calls this margin gamma. If unset, the margin is 1.",
        ge=0,
    )
    teacher: str | None = setting(
        None,
        "name, path or URL",
        "The policy is distilled from this teacher, which scores the sampled tokens. It is a "
        "model with the policy's vocabulary, which the run serves on devices of its own, or the "
        "URL of an SGLang server. If unset, only sources with their own `teacher` have one.",
        min_length=1,
    )
    teacher_coef: float = setting(
        1.0,
        "number",
        "Each token's advantage is lowered by this coefficient times the token's log-ratio of "
        "the policy to the teacher, which minimises the reverse KL divergence.",
        ge=0,
    )

    @property
    def method(self) -> Method:
        """Each value is the one that is set, or else the preset's, or else the loss's usual."""
        chosen = PRESETS[self.preset] | self.model_dump(
            include=set(vars(Method())), exclude_none=True
        )
        chosen.setdefault("whiten", chosen.get("advantage") in RETURN_ADVANTAGES)
        return replace(USUAL_WITH_LOSS.get(chosen["loss"], Method()), **chosen)

    @property
    def loss_needs(self) -> LossNeeds:
        return LOSSES.get(self.method.loss, OWN_LOSS_NEEDS)

    @property
    def uses_reference(self) -> bool:
        is_declared = "reference_logprobs" in self.loss_needs.streams
        return bool(self.kl_coef or self.kl_reward_coef or is_declared)

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        method = self.method
        for key, known in (("advantage", ADVANTAGES), ("loss", LOSSES)):
            name = getattr(self, key)
            if name is not None and name not in known and ".py:" not in name:
                raise ValueError(f"{key} is {', '.join(known)} or file.py:name, not {name}")
        self._check_all_are_used()
        if self.kl_reward_coef and ".py:" in method.advantage:
            raise ValueError(
                "kl_reward_coef needs a built-in advantage, because your own is computed before "
                "the reference has scored the tokens. Use algo.kl_coef instead"
            )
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

    def _check_all_are_used(self) -> None:
        """Refuse a setting that the chosen advantage or loss has no use for."""
        method, unused = self.method, dict[str, str]()
        with_loss, with_advantage = f"loss={method.loss}", f"advantage={method.advantage}"
        if self.loss_needs.pairs:
            unused |= dict.fromkeys(NOT_FOR_PAIRS, with_loss)
        else:
            unused["preference_beta"] = with_loss
        if method.loss != "simpo":
            unused["preference_margin"] = with_loss
        if method.advantage not in RETURN_ADVANTAGES:
            unused.setdefault("gamma", with_advantage)
        if method.advantage != "gae":
            unused.setdefault("gae_lambda", with_advantage)
        if not self.uses_reference:
            unused["reference"] = f"{with_loss} and no KL term"
        for key, cause in unused.items():
            value, default = getattr(self, key), type(self).model_fields[key].default
            is_off = (key, value) in (("whiten", False), ("correction", "none"))
            if value != default and not is_off:
                raise ValueError(f"{key} is set, but it would do nothing with {cause}")
