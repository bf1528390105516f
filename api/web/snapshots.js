// Named snapshots. The server keeps the model's state, and this browser keeps the conversation that goes with it.

import { currentChat, forgetSnapshot, openChat, promptFields } from "./chat.js";
import { byId, element, formatBytes, formatCount } from "./dom.js";
import { call } from "./server.js";

const pathOf = (name) => `v1/snapshots/${encodeURIComponent(name)}`;
const storageKey = (name) => `snapshot ${name}`;

async function save(name) {
  const fields = promptFields();
  if (!fields.messages.length) throw new Error("There is no conversation to save yet.");
  await call("POST", "v1/snapshots", { name, ...fields });
  localStorage.setItem(storageKey(name), JSON.stringify(currentChat()));
  byId("snapshot-name").value = "";
}

async function restore(name) {
  const { imported } = await call("POST", `${pathOf(name)}/restore`);
  const chat = JSON.parse(localStorage.getItem(storageKey(name))) ?? currentChat();
  openChat({ ...chat, snapshot: imported ? name : undefined });
}

async function remove(name) {
  await call("DELETE", pathOf(name));
  localStorage.removeItem(storageKey(name));
  forgetSnapshot(name);
}

async function perform(action, name, pastTense) {
  const note = byId("snapshot-note");
  Object.assign(note, { className: "", textContent: "Working…" });
  try {
    await action(name);
    await showSnapshots();
    note.textContent = `${pastTense} ${name}.`;
  } catch (error) {
    Object.assign(note, { className: "error", textContent: error.message });
  }
}

function row({ name, tokens, bytes }) {
  const size = element("small", {}, `${formatCount(tokens)} tokens · ${formatBytes(bytes)}`);
  return element(
    "li",
    {},
    element("span", { title: name }, name, size),
    element("button", { onclick: () => perform(restore, name, "Restored") }, "Restore"),
    element("button", { onclick: () => confirm(`Delete ${name}?`) && perform(remove, name, "Deleted") }, "Delete"),
  );
}

export async function showSnapshots() {
  const { data } = await call("GET", "v1/snapshots");
  byId("snapshots").replaceChildren(...data.map(row));
}

export function startSnapshots() {
  byId("save-snapshot").addEventListener("submit", (event) => {
    event.preventDefault();
    perform(save, byId("snapshot-name").value.trim(), "Saved");
  });
}
