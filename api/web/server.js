// Calls to the server, with the API key if it asks for one.

import { byId } from "./dom.js";

byId("key-dialog").addEventListener("close", () => sessionStorage.setItem("key", byId("key").value));

async function send(method, path, body, signal) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method, headers, signal, body: body && JSON.stringify(body) });
  if (response.ok) return response;
  if (response.status === 401 && !byId("key-dialog").open) byId("key-dialog").showModal();
  const failure = await response.json().catch(() => null);
  throw new Error(failure?.error.message ?? `The server answered ${response.status}.`);
}

export async function call(method, path, body) {
  return (await send(method, path, body)).json();
}

/** The chunks of a streamed chat completion. */
export async function* chatChunks(body, signal) {
  const response = await send("POST", "v1/chat/completions", { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer was complete.");
    const events = (pending + value).split("\n\n");
    pending = events.pop();
    for (const event of events.filter((text) => text.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
