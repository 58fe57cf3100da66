"""What every block of a plan has in common."""

from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, model_validator


def as_flag(value: object) -> bool | None:
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValueError:
        return None


class Block(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_is_absent(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = cls.keys()
        return {key: value for key, value in data.items() if value is not None or key not in known}

    @classmethod
    def keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]


def on_or_off(value: object) -> object:
    """Read `true` as a block with its defaults, and `false` as no block."""
    flag = as_flag(value)
    return value if flag is None else {} if flag else None
