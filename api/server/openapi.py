"""The OpenAPI document, derived from the routes and their request models."""

import inspect
import re
from collections.abc import Sequence
from importlib.metadata import version

from pydantic.json_schema import models_json_schema

from pillion.api.dialects.openai import error_body
from pillion.api.wire.bodies import Json
from pillion.api.wire.routing import BINARY, EVENT_STREAM, JSON, Route, Router
from pillion.api.wire.service import Service

SCHEMAS = "#/components/schemas/"
VARIABLE = re.compile(r"<(?:(\w+):)?(\w+)>")  # Flask's <converter:name>
ERROR_SCHEMA = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["message", "type"],
            "properties": {"message": {"type": "string"}, "type": {"type": "string"}},
        }
    },
}
KEY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def document_router(routers: Sequence[Router]) -> Router:
    router = Router("OpenAPI", error_body)

    @router.route("GET", "/openapi.json")
    def get_openapi(service: Service) -> Json:
        """Describe every route."""
        return document([*routers, router])

    return router


def document(routers: Sequence[Router]) -> Json:
    bodies = [route.body for router in routers for route in router.routes if route.body]
    _, schemas = models_json_schema([(body, "validation") for body in bodies], ref_template=SCHEMAS + "{model}")
    paths: dict[str, Json] = {}
    for router in routers:
        for route in router.routes:
            path = VARIABLE.sub(r"{\2}", route.paths[0])
            paths.setdefault(path, {})[route.method.lower()] = {"tags": [router.title], **_operation(route)}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Pillion", "version": version("pillion")},
        "paths": paths,
        "components": {"schemas": {**schemas["$defs"], "Error": ERROR_SCHEMA}, "securitySchemes": KEY_SCHEMES},
    }


def _operation(route: Route) -> Json:
    produces = [route.produces]
    if route.body and "stream" in route.body.model_fields:
        produces.append(EVENT_STREAM)
    operation: Json = {
        "operationId": route.handler.__name__,
        "summary": inspect.getdoc(route.handler),
        "parameters": _parameters(route),
        # The empty requirement stands for a server that was started without a key.
        "security": [] if route.public else [{}, *({scheme: []} for scheme in KEY_SCHEMES)],
        "responses": {
            "200": {"description": "Success.", "content": {media_type: {} for media_type in produces}},
            "default": {"description": "An error.", "content": {JSON: {"schema": {"$ref": SCHEMAS + "Error"}}}},
        },
    }
    if aliases := route.paths[1:]:
        operation["description"] = f"Also at {', '.join(aliases)}."
    if route.body:
        content = {JSON: {"schema": {"$ref": SCHEMAS + route.body.__name__}}}
        operation["requestBody"] = {"required": True, "content": content}
    elif route.method == "PUT":
        content = {BINARY: {"schema": {"type": "string", "format": "binary"}}}
        operation["requestBody"] = {"required": True, "content": content}
    return operation


def _parameters(route: Route) -> list[Json]:
    number, text = {"type": "integer", "minimum": 0}, {"type": "string"}
    in_path = [(name, "path", number if kind == "int" else text) for kind, name in VARIABLE.findall(route.paths[0])]
    in_query = [(name, "query", {**text, "enum": list(values)}) for name, values in route.query.items()]
    return [
        {"name": name, "in": place, "required": True, "schema": schema} for name, place, schema in in_path + in_query
    ]
