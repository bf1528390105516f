"""Tools and calls in the engine's shape, which is that of OpenAI's chat API."""

from pillion.api.wire.bodies import Body, Json


class Function(Body):
    name: str
    description: str | None = None
    parameters: Json | None = None


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
