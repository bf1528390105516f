"""Named snapshots: create, list, restore, export, import and delete."""

from dataclasses import asdict

from flask import Response, request
from pydantic import Field, StrictInt
from werkzeug.wsgi import wrap_file

from pillion.api.dialects.openai import error_body
from pillion.api.dialects.openai_chat import ChatInput, Message
from pillion.api.wire.bodies import Items, Json, Tokens
from pillion.api.wire.routing import BINARY, Router
from pillion.api.wire.service import Service
from pillion.engine import RequestError, SnapshotInfo

router = Router("Snapshots", error_body)


class SnapshotRequest(ChatInput):
    """Either `messages`, with the `tools` and thinking fields that later requests will send, or a `prompt`."""

    name: str
    messages: Items[Message] = Field(default=[])
    prompt: str | Tokens[StrictInt] = ""


def _described(snapshot: SnapshotInfo) -> Json:
    return {"object": "snapshot", **asdict(snapshot)}


@router.route("POST", "/v1/snapshots")
def create_snapshot(service: Service, body: SnapshotRequest) -> Json:
    """Compute a prompt and keep its state on disk, replacing any snapshot of that name."""
    if bool(body.messages) == bool(body.prompt):
        raise RequestError("a snapshot needs either `messages` or `prompt`", "messages")
    return _described(service.engine.snapshots.create(body.name, body.prompt or body.to_conversation(service)))


@router.route("GET", "/v1/snapshots")
def list_snapshots(service: Service) -> Json:
    """List the named snapshots of this model."""
    return {"object": "list", "data": [_described(snapshot) for snapshot in service.engine.snapshots.list()]}


@router.route("GET", "/v1/snapshots/<name>")
def get_snapshot(service: Service, name: str) -> Json:
    """Describe a snapshot."""
    return _described(service.engine.snapshots.info(name))


@router.route("DELETE", "/v1/snapshots/<name>")
def delete_snapshot(service: Service, name: str) -> Json:
    """Delete a snapshot."""
    service.engine.snapshots.delete(name)
    return {"object": "snapshot", "name": name, "deleted": True}


@router.route("POST", "/v1/snapshots/<name>/restore")
def restore_snapshot(service: Service, name: str) -> Json:
    """Load a snapshot into the prefix cache ahead of the request that needs it."""
    return _described(service.engine.snapshots.restore(name))


@router.route("GET", "/v1/snapshots/<name>/content", produces=BINARY)
def export_snapshot(service: Service, name: str) -> Response:
    """Download a snapshot's file."""
    file = service.engine.snapshots.export(name)
    # waitress takes the length from the open file, and sends it without holding a thread.
    return Response(wrap_file(request.environ, file), mimetype=BINARY, direct_passthrough=True)


@router.route("PUT", "/v1/snapshots/<name>/content")
def import_snapshot(service: Service, name: str) -> Json:
    """Upload a snapshot's file. It serves only the requests that name it."""
    return _described(service.engine.snapshots.import_from(name, request.environ["wsgi.input"]))
