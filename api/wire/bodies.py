"""Reads a JSON request body into a model, within stated limits."""

import json
from typing import Annotated, Any, TypeVar

from flask import request
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails
from werkzeug.exceptions import RequestEntityTooLarge

from pillion.engine import RequestError

MAX_BODY_BYTES = 32 << 20
MAX_NESTING = 64
MAX_VALUES = 1 << 20
MAX_ITEMS = 10_000
TOO_DEEP = f"the request body nests deeper than {MAX_NESTING} levels"

T = TypeVar("T")
Json = dict[str, Any]
# Stopping at the first bad item keeps a long list from producing an error for each of them.
Items = Annotated[list[T], Field(max_length=MAX_ITEMS, fail_fast=True)]
Tokens = Annotated[list[T], Field(fail_fast=True)]


class Body(BaseModel):
    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        """Clients send null for a field that they mean to leave out."""
        return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value

    def renames(self) -> dict[str, str]:
        """The engine's names for parts of this request, and what the client called them."""
        return {}

    def reworded(self, error: RequestError) -> RequestError:
        for ours, theirs in self.renames().items():
            if error.field and error.field.startswith(ours):
                return RequestError(str(error).replace(ours, theirs, 1), error.field.replace(ours, theirs, 1))
        return error


def read_body[BodyT: Body](model: type[BodyT]) -> BodyT:
    """The current request's body. Content-Type is not consulted, since `curl -d` claims to send a form."""
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise RequestEntityTooLarge(f"the request body is larger than {MAX_BODY_BYTES >> 20} MiB")
    document = _parse(request.get_data(cache=False) or b"{}")
    try:
        return model.model_validate(document)
    except ValidationError as error:
        # A union fails once per member. The member that got furthest is the one that the client meant.
        failures = [(_path(document, failure), failure["msg"]) for failure in error.errors(include_input=False)]
        path, message = max(failures, key=lambda failure: len(failure[0]))
        field = "".join(path).removeprefix(".")
        raise RequestError(f"{field}: {message}", field) from None


def _parse(data: bytes) -> Json:
    try:
        document = json.loads(data)
    except RecursionError:
        raise RequestError(TOO_DEEP) from None
    except ValueError as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise RequestError("the request body must be a JSON object")
    _check_size(document)
    return document


def _check_size(document: Json) -> None:
    level: list[Any] = [document]
    values = 0
    for _ in range(MAX_NESTING):
        values += sum(map(len, level))
        if values > MAX_VALUES:
            raise RequestError(f"the request body has more than {MAX_VALUES:,} values")
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise RequestError(TOO_DEEP)


def _path(document: Json, failure: ErrorDetails) -> list[str]:
    """The steps from the document to the value at fault, without the names that pydantic gives to union members."""
    node: Any = document
    steps = []
    for key in failure["loc"]:
        if isinstance(node, list) and isinstance(key, int) and key < len(node):
            steps.append(f"[{key}]")
            node = node[key]
        elif isinstance(node, dict) and node.get(key) is not None:
            steps.append(f".{key}")
            node = node[key]
    if failure["type"] == "missing" and isinstance(node, dict):
        steps.append(f".{failure['loc'][-1]}")
    return steps
