"""The parts of the OpenAPI document that FastAPI cannot infer, as routes parse their own bodies."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from service.problems import Problem
from service.requests.bodies import FORM_MEDIA_TYPE
from service.requests.parameters import find_parameter
from service.routes.examples import EXAMPLE_REQUESTS
from tmdiag.data.request import Request
from tmdiag.io.options import TableOptions

_REF_TEMPLATE = "#/components/schemas/{model}"
_TABLE_MEDIA_TYPES = {
    "text/csv": "Delimited text, with any separator.",
    "text/tab-separated-values": "Text separated by tabs.",
    "text/plain": "Text separated in any other way, ARFF or libsvm.",
    "application/x-ndjson": "JSON Lines: an object or an array for each row.",
    "application/octet-stream": "Parquet, Feather, xlsx, npz, gzip or a saved machine.",
}
_FORM_FILES = {
    "file": "The training samples: a table, an npz file or a JSON request.",
    "eval": "Samples to score on.",
    "machine": "A saved machine, or machine settings as JSON.",
    "settings": "JSON with any of `machine`, `options`, `spec` and `table`.",
    "spec": "Names for the bits, as JSON.",
}
_COMMON_SETTINGS = (
    *("machine", "nClauses", "s", "T", "nStates", "epochs"),
    *("effort", "targetAccuracy", "trustedInputs", "seed"),
    *("name", "project", "case", "revision"),
)
SETTING_PARAMETERS = [
    {"name": p.name, "in": "query", "description": p.description, "schema": {"type": "string"}}
    for p in map(find_parameter, [*TableOptions.model_fields, *_COMMON_SETTINGS])
]
"""The documented parameters of `RequestBody.query`. Every other setting is accepted there too."""
_registered_models: list[type[BaseModel]] = [Problem]


def describe_json_body(model: type[BaseModel], example: Any) -> dict[str, Any]:
    """Register `model`, and return the `openapi_extra` of a route whose body is that model."""
    _registered_models.append(model)
    media = {"schema": {"$ref": _REF_TEMPLATE.format(model=model.__name__)}, "example": example}
    return {"requestBody": {"required": True, "content": {"application/json": media}}}


def describe_request_body(kind: str) -> dict[str, Any]:
    """Return the `openapi_extra` of a route that takes a JSON request, a table or a form."""

    def describe_files(descriptions: dict[str, str]) -> dict[str, Any]:
        binary_schema = {"type": "string", "format": "binary"}
        return {name: binary_schema | {"description": text} for name, text in descriptions.items()}

    schemas = describe_files(_TABLE_MEDIA_TYPES)
    schemas[FORM_MEDIA_TYPE.decode()] = {
        "type": "object",
        "properties": describe_files(_FORM_FILES),
        "additionalProperties": {"type": "string", "description": "Any query parameter."},
    }
    extra = describe_json_body(Request, EXAMPLE_REQUESTS[kind])
    extra["requestBody"]["content"] |= {key: {"schema": schema} for key, schema in schemas.items()}
    return extra | {"parameters": SETTING_PARAMETERS}


def describe_query_parameters(*models: type[BaseModel]) -> dict[str, Any]:
    """Return the `openapi_extra` of a route whose query has the fields of `models`."""
    parameters = [
        {"name": name, "in": "query", "description": schema["description"], "schema": schema}
        for model in models
        for name, schema in model.model_json_schema()["properties"].items()
    ]
    return {"parameters": parameters}


def extend_openapi(app: FastAPI) -> None:
    """Make the app's OpenAPI document include the registered models and the API key."""
    get_cached_document = app.openapi

    def build_document() -> dict[str, Any]:
        if app.openapi_schema is None:
            document = get_cached_document()
            _, schemas = models_json_schema(
                [(model, "validation") for model in _registered_models], ref_template=_REF_TEMPLATE
            )
            components = document["components"]
            components["schemas"] |= schemas["$defs"]
            components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            document["security"] = [{}, {"key": []}]
        return get_cached_document()

    app.openapi = build_document  # type: ignore[method-assign]
