"""Some settings take either one text or a list of entries. These types help to declare them."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Discriminator, Field, Tag

UNION_TAGS = ("<text>", "<list>")  # pydantic puts them into the place of an error
Text = Annotated[str, Field(min_length=1), Tag("<text>")]
TEXT_OR_LIST = Discriminator(lambda value: "<text>" if isinstance(value, str) else "<list>")


def entries(main_key: str) -> BeforeValidator:
    """Make a validator that takes one mapping as a list of one, and text as an entry's main key."""

    def normalise(value: Any) -> Any:
        value = [value] if isinstance(value, dict) else value
        if not isinstance(value, list):
            return value
        if not value:
            raise ValueError("the list is empty")
        return [{main_key: entry} if isinstance(entry, str) else entry for entry in value]

    return BeforeValidator(normalise)
