"""Tools and calls in the engine's shape, which is that of OpenAI's chat API."""

from pillion.api.wire.bodies import Body, Json


class Function(Body):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False  # enforce the parameters even when the model was free not to call

    def as_tool(self) -> Json:
        return {"type": "function", "function": {name: getattr(self, name) for name in Function.model_fields}}


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
