// What several views show: amounts, times, badges, tables and bars.

import { h } from "./dom.js";

export const number = (value) => value.toLocaleString("en");

export const plural = (count, one, many = `${one}s`) => `${number(count)} ${count === 1 ? one : many}`;

export function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, value)) / 10));
  const amount = value / 1024 ** power;
  return `${amount.toFixed(power && amount < 10 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function when(moment) {
  const date = new Date(moment);
  const seconds = Math.abs(date - Date.now()) / 1000;
  const [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, size]) => seconds >= size) ?? ["s", 1];
  const span = `${Math.floor(seconds / size)} ${unit}`;
  return h("time", { title: date.toLocaleString() }, date > Date.now() ? `in ${span}` : `${span} ago`);
}

export const clock = (moment) => new Date(moment).toLocaleTimeString("en-GB");

export const badge = (state, text = state) => h("span.badge", { "data-state": state }, text.replaceAll("_", " "));

export const sandboxLink = (id) => h("a.id", { href: `#/sandboxes/${id}` }, id);

export const empty = (text) => h("p.empty", text);

export const heading = (title, ...rest) => h("header.heading", h("h1", title), rest);

export const card = (title, ...content) => h("section.card", title && h("h2", title), content);

export const tile = (label, value, note) => h("div.tile", h("span", label), h("strong", value), h("small", note));

export const tags = (pairs) => Object.entries(pairs).map(([key, value]) => h("span.tag", h("bdi", key), "=", h("bdi", value)));

/** `columns` maps each title to the function that makes its cell. */
export function table(rows, keyOf, columns, whenEmpty) {
  if (!rows.length) return empty(whenEmpty);
  const head = h("tr", Object.keys(columns).map((title) => h("th", title)));
  const body = rows.map((row) => h("tr", { "data-key": keyOf(row) }, Object.values(columns).map((cell) => h("td", cell(row)))));
  return h("div.scrolls", h("table", h("thead", head), h("tbody", body)));
}

/** `parts` maps each class to its amount. */
export function bar(whole, parts) {
  const width = (amount) => `${((100 * amount) / Math.max(1, whole)).toFixed(2)}%`;
  return h("span.bar", Object.entries(parts).map(([kind, amount]) => h("i", { class: kind, style: { width: width(amount) } })));
}

export function pager(offset, size, total, go) {
  if (total <= size) return null;
  return h(
    "footer.pager",
    h("span", `${number(offset + 1)}–${number(Math.min(total, offset + size))} of ${number(total)}`),
    h("button", { disabled: offset === 0, onclick: () => go(Math.max(0, offset - size)) }, "Previous"),
    h("button", { disabled: offset + size >= total, onclick: () => go(offset + size) }, "Next"),
  );
}

/** The offset, moved back if the list has shrunk from under it. */
export const lastPageAtMost = (offset, size, total) => Math.min(offset, Math.max(0, Math.ceil(total / size) - 1) * size);

export function searchBox(placeholder, changed) {
  const oninput = (event) => changed(event.target.value.trim().toLowerCase());
  return h("input", { type: "search", placeholder, "aria-label": placeholder, maxlength: 256, oninput });
}
