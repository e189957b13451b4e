"""What every section of a recipe has in common."""

from contextlib import suppress
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator
from pydantic_core import ErrorDetails


class Section(BaseModel):
    """Frozen and closed. The string under a field is its description."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        field_title_generator=lambda name, _: name,  # so that the run form shows the keys themselves
        protected_namespaces=(),
    )

    @field_validator("*", mode="before")
    @classmethod
    def _read_numbers_as_meant(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        kinds = {annotation, *get_args(annotation)}
        # YAML reads `yes` and `off` as booleans, and pydantic would then read those as 1 and 0.
        if isinstance(value, bool) and {int, float} & kinds:
            raise ValueError("should be a number")
        if isinstance(value, str) and int in kinds and "e" in value.lower():  # pydantic takes "1000", but not "1e3"
            with suppress(ValueError):
                return float(value)
        return value

    def refuse_changed(self, *names: str, unless: str) -> None:
        """Refuses settings that differ from their defaults but would have no effect. No names means all fields."""
        for name in names or type(self).model_fields:
            if getattr(self, name) != type(self).model_fields[name].get_default(call_default_factory=True):
                raise ValueError(f"`{name}` has no effect unless {unless}")


def error_text(details: ErrorDetails) -> str:
    """pydantic's message, worded to follow the setting's name: "should be ..."."""
    return details["msg"].removeprefix("Value error, ").removeprefix("Input ")
