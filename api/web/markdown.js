// The Markdown that models write, as DOM nodes. HTML in it stays text, and an image becomes a link.

import { element } from "./dom.js";

const MAX_DEPTH = 12;
const FENCE = /^(\s*)(`{3,}|~{3,})[^`]*$/;
const HEADING = /^ {0,3}(#{1,6})\s+(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~[\]#|<>])/,
    /(?<ticks>`{1,3})(?<code>.{1,999}?)\k<ticks>/,
    /\*\*(?<strong>\S.{0,999}?)\*\*(?!\*)/,
    /~~(?<del>\S.{0,999}?)~~/,
    /\*(?<em>[^\s*][^*\n]{0,999})(?<!\s)\*/,
    /\b_(?<underscored>[^\s_][^_\n]{0,999})_\b/,
    /!?\[(?<label>[^[\]\n]{1,999})\]\((?<target>https?:\/\/[^\s)]{1,1999})\)/,
  ].map((part) => part.source).join("|"),
  "g",
);

export function renderMarkdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [lines.join("\n")];
  const nodes = [];
  for (let at = 0; at < lines.length; ) {
    if (!lines[at].trim()) {
      at += 1;
      continue;
    }
    const [node, next] = (readerAt(lines, at) ?? readParagraph)(lines, at, depth);
    nodes.push(node);
    at = next;
  }
  return nodes;
}

/** A reader takes the block that starts at a line, and returns its node and the line after it. */
function readerAt(lines, at) {
  const line = lines[at];
  if (FENCE.test(line)) return readCode;
  if (HEADING.test(line)) return readHeading;
  if (RULE.test(line)) return () => [element("hr"), at + 1];
  if (QUOTE.test(line)) return readQuote;
  if (ITEM.test(line)) return readList;
  if (line.includes("|") && TABLE_RULE.test(lines[at + 1] ?? "")) return readTable;
  return null;
}

function skipWhile(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at += 1;
  return at;
}

const indentOf = (line) => line.length - line.trimStart().length;
const dedent = (lines, width) => lines.map((line) => line.slice(Math.min(width, indentOf(line))));

function readParagraph(lines, at) {
  const end = skipWhile(lines, at + 1, (line, index) => line.trim() && !readerAt(lines, index));
  return [element("p", {}, ...inline(lines.slice(at, end).join("\n"))), end];
}

function readCode(lines, at) {
  const [, indent, fence] = lines[at].match(FENCE);
  const end = skipWhile(lines, at + 1, (line) => !line.trim().startsWith(fence));
  const code = dedent(lines.slice(at + 1, end), indent.length).join("\n");
  return [element("pre", {}, element("code", {}, code)), end + 1];
}

function readHeading(lines, at) {
  const [, hashes, title] = lines[at].match(HEADING);
  return [element(`h${Math.min(6, hashes.length + 2)}`, {}, ...inline(title)), at + 1];
}

function readQuote(lines, at, depth) {
  const end = skipWhile(lines, at, (line) => QUOTE.test(line));
  const quoted = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [element("blockquote", {}, ...blocks(quoted, depth + 1)), end];
}

function readList(lines, at, depth) {
  const [, indent, number] = lines[at].match(ITEM);
  const list = number ? element("ol", { start: Number(number) }) : element("ul");
  for (let item; (item = lines[at]?.match(ITEM)) && Boolean(item[2]) === Boolean(number); ) {
    const end = skipWhile(lines, at + 1, (line) => !line.trim() || indentOf(line) > indent.length + 1);
    const content = [lines[at].slice(item[0].length), ...dedent(lines.slice(at + 1, end), item[0].length)];
    list.append(element("li", {}, ...blocks(content, depth + 1)));
    at = end;
  }
  return [list, at];
}

function readTable(lines, at) {
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", {}, ...cells.map((cell) => element(tag, {}, ...inline(cell.trim()))));
  };
  const end = skipWhile(lines, at + 2, (line) => line.includes("|"));
  return [element("table", {}, row(lines[at], "th"), ...lines.slice(at + 2, end).map((line) => row(line, "td"))), end];
}

function inline(text) {
  const nodes = [];
  let at = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(at, match.index), inlineNode(match.groups));
    at = match.index + match[0].length;
  }
  return [...nodes, text.slice(at)];
}

function inlineNode({ escaped, code, strong, del, em, underscored, label, target }) {
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (target) return element("a", { href: target, target: "_blank", rel: "noreferrer" }, ...inline(label));
  return element(strong ? "strong" : del ? "del" : "em", {}, ...inline(strong ?? del ?? em ?? underscored));
}
