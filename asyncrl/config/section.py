"""Every section of the settings is a `Section`, whose fields are declared with `setting`."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator


def setting(default: Any, unit: str, description: str, **limits: Any) -> Any:
    """Declare a field, with the unit and the description that the reference page shows."""
    return Field(default, description=description, json_schema_extra={"unit": unit}, **limits)


class Section(BaseModel):
    """A section holds settings that belong together. They can be assigned until it is frozen."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    __slots__ = ("_is_frozen",)  # pydantic neither copies nor compares a slot

    def freeze(self) -> Self:
        """Refuse every later assignment, in nested sections too. A deep copy can be edited."""
        object.__setattr__(self, "_is_frozen", True)
        for _, value in self:
            for entry in value if isinstance(value, list) else [value]:
                if isinstance(entry, Section):
                    entry.freeze()
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if getattr(self, "_is_frozen", False):
            raise AttributeError(f"Cannot set {name}: the settings are frozen once resolved.")
        super().__setattr__(name, value)

    @field_validator("*", mode="before")
    @classmethod
    def _no_switch_for_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        # YAML reads yes, no, on and off as switches, and pydantic would take those for 1 and 0.
        is_switch = cls.model_fields[str(info.field_name)].annotation in (bool, bool | None)
        if isinstance(value, bool) and not is_switch:
            raise ValueError("this setting cannot be true or false")
        return value
