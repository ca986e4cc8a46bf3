// What the other scripts share: the report's data, and ways to show it.
// Text from users reaches the page only as text nodes and attribute values.
"use strict";

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);

/** Give `node` attributes, and children that are nodes or text. */
function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function element(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

function button(attributes, action, ...children) {
  const node = element("button", { type: "button", ...attributes }, ...children);
  node.addEventListener("click", action);
  return node;
}

/** The number that JSON holds as a number or as Python's text for it. Null means "not measured". */
function parseNumber(stored) {
  return typeof stored === "string" ? Number(stored.replace("inf", "Infinity")) : stored;
}

// A column holds each of its distinct `values` once, and in `codes` the position of each row's.
const columns = new Map(report.columns.map((column) => [column.key, column]));
for (const column of report.columns) {
  column.isNumber = !["text", "verdict"].includes(column.kind);
  if (column.isNumber) column.values = column.values.map(parseNumber);
}
const allRows = Array.from({ length: report.count }, (_, row) => row);

/** A function from a row's position to its value. A column that was left out gives null. */
function reader(key) {
  const column = columns.get(key);
  return column ? (row) => column.values[column.codes[row]] : () => null;
}

const severity = (verdict) => report.verdicts.indexOf(verdict);
const fails = (verdict) => report.failing.includes(verdict);
const badge = (verdict) => element("span", { class: `badge ${verdict}` }, verdict);
const counted = (count, noun) => `${formatted("count", count)} ${noun}${count === 1 ? "" : "s"}`;

/** The lesser and the greater of two measurements, either of which may be null. */
const least = (a, b) => (a === null || b === null ? (a ?? b) : Math.min(a, b));
const greatest = (a, b) => (a === null || b === null ? (a ?? b) : Math.max(a, b));

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const byteUnit = (bytes) => Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
const thousands = new Intl.NumberFormat("en");
const FORMATS = {
  count: (x) => thousands.format(x),
  bits: (x) => x.toFixed(1),
  error: (x) => (x ? x.toExponential(1) : "0"),
  number: (x) => String(Number.isInteger(x) && Math.abs(x) < 1e12 ? x : Number(x.toPrecision(6))),
  bytes: (x) => `${Number((x / 1024 ** byteUnit(x)).toPrecision(4))} ${BYTE_UNITS[byteUnit(x)]}`,
};

/** A value as text, in the way that its `kind` of column shows it. */
function formatted(kind, value) {
  if (typeof value !== "number") return value ?? "";
  return Number.isFinite(value) ? FORMATS[kind](value) : String(value).replace("Infinity", "Inf");
}

/** Text that is cut in the middle if it is too long to read. */
function shortened(text, most = 160) {
  return text.length > most ? `${text.slice(0, most / 2)}…${text.slice(-most / 2)}` : text;
}
