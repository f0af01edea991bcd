"""The Pydantic base class of every JSON request and response."""

from typing import Any

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, model_validator
from pydantic.alias_generators import to_camel
from pydantic_core import CoreSchema

_MAX_FIELDS = 1000


def _enable_fail_fast(schema: Any) -> None:
    """Make every container in a core `schema` stop validating at its first invalid item."""
    if isinstance(schema, dict) and schema.get("type") in ("list", "tuple", "dict"):
        schema["fail_fast"] = True
    if isinstance(schema, dict):
        schema = [part for key, part in schema.items() if key != "default"]
    for part in schema if isinstance(schema, list | tuple) else ():
        _enable_fail_fast(part)


class JsonModel(BaseModel):
    """camelCase in JSON and snake_case in Python. Input may use either, but no unknown fields."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        frozen=True,
    )

    # Only the first error is reported, and Pydantic would allocate one for each invalid item.
    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        _enable_fail_fast(handler.resolve_ref_schema(schema))
        return schema

    @model_validator(mode="before")
    @classmethod
    def _check_field_count(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and len(fields) > _MAX_FIELDS:
            raise ValueError(f"has {len(fields):,} fields; the maximum is {_MAX_FIELDS:,}")
        return fields
