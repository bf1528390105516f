"""Routes as data, from which both the Flask application and the OpenAPI document are built."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, get_type_hints

from pillion.api.wire.bodies import Body, Json
from pillion.api.wire.problems import Problem

ErrorFormat = Callable[[Problem], Json]

JSON = "application/json"
EVENT_STREAM = "text/event-stream"
BINARY = "application/octet-stream"


@dataclass(frozen=True)
class Route:
    """`handler` takes the service, then by name the path's variables and, if it declares one, a `body`."""

    method: str
    paths: tuple[str, ...]  # in Flask's syntax; those after the first are aliases
    handler: Callable[..., Any]
    body: type[Body] | None
    public: bool  # answers without an API key
    produces: str
    query: Mapping[str, tuple[str, ...]]  # required parameters, and the values of each


@dataclass
class Router:
    """A group of routes that word their errors alike."""

    title: str
    error_format: ErrorFormat
    routes: list[Route] = field(default_factory=list)

    def route[Handler: Callable[..., Any]](
        self,
        method: str,
        *paths: str,
        public: bool = False,
        produces: str = JSON,
        query: Mapping[str, tuple[str, ...]] | None = None,
    ) -> Callable[[Handler], Handler]:
        def add(handler: Handler) -> Handler:
            body = get_type_hints(handler).get("body")
            self.routes.append(Route(method, paths, handler, body, public, produces, query or {}))
            return handler

        return add
