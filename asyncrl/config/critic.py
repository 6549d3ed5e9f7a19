"""These settings describe the value model that `algo.advantage=gae` trains."""

from asyncrl.config.section import Section, setting


class CriticSettings(Section):
    """The critic shares the rest of the `learner` section, and `lora`, with the policy."""

    path: str | None = setting(
        None,
        "name or path",
        "The critic starts from this language model, with a new value head. The model must have "
        "the shape and the vocabulary of `model.path`. If unset, it starts from `model.path`.",
        min_length=1,
    )
    lr: float = setting(
        1e-5,
        "number",
        "The critic's AdamW uses this learning rate at the peak of the learner's schedule.",
        ge=0,
    )
    warmup_steps: int = setting(
        0,
        "steps",
        "The critic's first so many updates leave the policy as it is. These steps count towards "
        "`run.steps`.",
        ge=0,
    )
