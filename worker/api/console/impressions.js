// The panel of a user's recent impressions and their conversions.
import { Badge, Caption, ItemLink, Note, Panel, Row } from "./components.js";
import { createElement } from "./dom.js";
import { formatQuantity, formatRelativeTime, truncate } from "./format.js";

const MAX_IMPRESSIONS = 10;

function ImpressionItem(item) {
  const fatigueBadge = item.fatigue < 1 && Badge(`fatigue: score × ${Number(item.fatigue.toPrecision(2))}`);
  return createElement("div", { class: "impression-item" }, ItemLink(item), item.taken && Badge("taken"), fatigueBadge);
}

function ImpressionRow({ time, list, variant, items }) {
  const conversionCount = items.filter((item) => item.taken).length;
  const details = [list, variant && `variant ${variant}`, formatRelativeTime(new Date(time).toISOString())];
  const summary = createElement(
    "summary",
    {},
    `${formatQuantity(items.length, "item")}, ${conversionCount || "none"} taken`,
    Caption(details.filter(Boolean).map((text) => truncate(text)).join(" · ")),
  );
  return Row(`${time} ${list}`, createElement("details", {}, summary, items.map(ImpressionItem)));
}

export function ImpressionsPanel(impressions) {
  const rowList = createElement("ol", {}, impressions.slice(0, MAX_IMPRESSIONS).map(ImpressionRow));
  const truncationNote = impressions.length > MAX_IMPRESSIONS && Note(`The newest ${MAX_IMPRESSIONS}.`);
  return impressions.length > 0 && Panel("impressions", "Impressions", rowList, truncationNote);
}
