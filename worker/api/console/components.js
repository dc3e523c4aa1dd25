// Components shared by the views. A component is a capitalised function that returns DOM nodes.
import { createElement } from "./dom.js";
import { formatTitle, truncate } from "./format.js";

export const buildFragment = (route) => `#${new URLSearchParams(route)}`;

export const ItemLink = (item) =>
  createElement("a", { href: buildFragment({ item: item.item_id }), title: item.item_id, dir: "auto" }, formatTitle(item));
export const UserLink = (userId) => createElement("a", { href: buildFragment({ user: userId }), class: "id", dir: "auto" }, truncate(userId));

export const Note = (...content) => createElement("p", { class: "muted" }, content);
export const Warning = (...content) => createElement("p", { class: "warning", role: "alert", "data-key": "warning" }, content);
export const Badge = (text) => createElement("span", { class: "badge" }, text);
export const Caption = (...content) => createElement("small", {}, content);

export const Heading = (text, ...extras) =>
  createElement("div", { class: "view-heading", "data-key": "heading" }, createElement("h2", { tabindex: "-1", dir: "auto" }, text), extras);
export const Panel = (id, title, ...content) => createElement("div", { id }, createElement("h3", {}, title), content);
export const Columns = (...columns) =>
  createElement("div", { class: "columns", "data-key": "columns" }, columns.map((content) => createElement("div", {}, content)));

export const Row = (key, content, ...extras) => createElement("li", { "data-key": key }, createElement("div", {}, content), extras);
export const RowList = (rows, emptyText) => (rows.length ? createElement("ol", {}, rows) : Note(emptyText));

export function FieldList(record) {
  const Field = ([name, value]) => [createElement("dt", {}, name), createElement("dd", { dir: "auto" }, truncate([value].flat().join(", "), 1000))];
  return createElement("dl", {}, Object.entries(record).map(Field));
}

export function Table(label, headings, rows) {
  const TableRow = (tag, cells) => createElement("tr", {}, cells.map((cell) => createElement(tag, {}, cell)));
  const table = createElement("table", {}, TableRow("th", headings), rows.map((cells) => TableRow("td", cells)));
  return createElement("div", { class: "scrollable", tabindex: "0", role: "region", "aria-label": label }, table);
}
