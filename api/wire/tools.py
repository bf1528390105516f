"""Tools and calls in the engine's shape, which is that of OpenAI's chat API."""

from pydantic_core import from_json

from pillion.api.wire.bodies import Body, Json
from pillion.engine import GenerationError


class Function(Body):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False  # enforce the parameters even when the model was free not to call

    def as_tool(self) -> Json:
        return {"type": "function", "function": {name: getattr(self, name) for name in Function.model_fields}}


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def parse_arguments(text: str) -> Json:
    """Of arguments that a token limit cut short, those that are whole remain, as they do in a streaming client."""
    try:
        arguments: Json = from_json(text or "{}", allow_partial=True)
    except ValueError as error:
        raise GenerationError(f"the model wrote a tool call that is not valid JSON: {error}") from None
    return arguments
