"""These settings say how far off-policy training may go."""

from typing import Any, Literal, Self

from pydantic import (
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from asyncrl.config.section import Section, setting

Overdue = Literal["wait", "split", "drop", "allow"]
Lead = int | Literal["auto"]


class StalenessSettings(Section):
    max_lag: int = setting(
        1,
        "versions",
        "No token in the loss was sampled more than this many optimizer updates before the "
        "weights that train on it, unless `staleness.overdue` is `allow`. A bound of 0 makes "
        "training synchronous and on-policy.",
        ge=0,
    )
    lead: Lead = setting(
        "auto",
        "steps",
        "The replicas may start this many steps' worth of groups beyond the next step. The lead "
        "sets the lag of a typical token, and must lie between `staleness.publish_every` - 1 and "
        "`staleness.max_lag`. `auto` keeps choosing the smallest lead that costs almost no "
        "throughput.",
    )
    min_ess: float | None = setting(
        None,
        "fraction",
        "The run lowers the lead while the effective sample size of the importance weights, as a "
        "fraction of the batch, is below this value. If unset, the effective sample size does not "
        "affect the lead.",
        gt=0,
        lt=1,
    )
    overdue: Overdue = setting(
        "wait",
        "choice",
        "This rule applies when a group is still being sampled in the last step that may train on "
        "it. `wait` holds up the step. `split` trains on the group's finished responses now and "
        "on the others later. `drop` sets the group aside. `allow` trains on the group later, "
        "beyond the bound.",
    )
    publish_every: int = setting(
        1,
        "steps",
        "The learner publishes its weights to the replicas once in this many steps, and also for "
        "each evaluation. The value may be at most `staleness.max_lag` + 1.",
        ge=1,
    )

    @field_validator("lead", mode="wrap")
    @classmethod
    def _one_message(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"this is auto or a whole number of steps, not {value!r}") from None

    @model_validator(mode="after")
    def _can_make_progress(self) -> Self:
        if self.publish_every > self.max_lag + 1:
            raise ValueError(
                f"publish_every={self.publish_every} needs max_lag >= {self.publish_every - 1}: "
                f"at max_lag={self.max_lag} the replicas would wait for weights that never come"
            )
        if self.lead != "auto" and not self.publish_every - 1 <= self.lead <= self.max_lag:
            raise ValueError(
                f"lead={self.lead} must be auto, or between publish_every - 1 = "
                f"{self.publish_every - 1} and max_lag = {self.max_lag}"
            )
        return self
