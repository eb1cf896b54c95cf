"""A typed answer: `Agent(output=...)`."""

from typing import Any

from plainloop.errors import SetupError
from plainloop.tools import shapes
from plainloop.tools.repair import parse_json


class Output:
    def __init__(self, kind: Any) -> None:
        """`kind` is a type or a JSON Schema."""
        if isinstance(kind, dict):
            self._shape = shapes.of_schema("the output", kind)
        else:
            try:
                self._shape = shapes.of_type(kind)
            except Exception as error:
                raise SetupError(
                    f"output must be a type that JSON can hold, not {kind!r}."
                ) from error
        self.schema = self._shape.schema

    def parse(self, text: str) -> Any:
        """The validated answer, or ValueError with words for the model."""
        try:
            value = parse_json(text)
        except ValueError:
            if self.schema.get("type") != "string":
                raise ValueError("it is not JSON alone") from None
            value = text.strip()  # a choice or a date, without its quotes
        try:
            return self._shape.convert(value)
        except Exception as error:  # a user's validator may raise anything
            raise ValueError(str(error)) from None
