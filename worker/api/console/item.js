// The item view: one item's record, listing status and related lists.
import { getJson, ignoreNotFound } from "./api.js";
import { Badge, Columns, FieldList, Heading, Panel, Warning } from "./components.js";
import { createElement } from "./dom.js";
import { formatQuantity, formatTitle, truncate } from "./format.js";
import { LIST_PARAMETERS, ListPanel } from "./lists.js";

const WARNINGS_BY_STATUS = {
  blocked: "This item is blocked, so it is in no list. The command “warmstart unblock” lets it back in.",
  deleted: "This item was deleted, so it is in no list.",
  unavailable: "This item is marked as not available, so it is in no list.",
  scheduled: "This item will be in no list until its date of publication.",
  expired: "This item has expired, so it is in no list.",
};

export async function loadItemView({ item }) {
  const details = await getJson("item", { item }).catch(ignoreNotFound);
  if (!details) {
    const id = createElement("bdi", { class: "id" }, truncate(item));
    return [Heading("No such item"), Warning("There is no item “", id, "”. The search box finds items by title.")];
  }
  const statusWarning = details.status in WARNINGS_BY_STATUS && Warning(WARNINGS_BY_STATUS[details.status]);
  if (!details.record) return [Heading(truncate(item)), statusWarning];

  const parameters = { item, ...LIST_PARAMETERS };
  const [related, complements] = await Promise.all([getJson("related", parameters), getJson("bought-together", parameters)]);
  const { title, attributes, ...record } = details.record;
  const likeCount = createElement("span", { class: "muted" }, formatQuantity(details.likes, "like"));
  return [
    Heading(formatTitle(details.record), details.is_new && Badge("new"), likeCount),
    statusWarning,
    Columns(
      [Panel("record", "Record", FieldList(record)), attributes && Panel("attributes", "Attributes", FieldList(attributes))],
      ListPanel("items", "Related", related.items, "Nothing qualifies."),
      [
        ListPanel("next", "Taken next", related.next, "Nothing is known to follow it yet."),
        ListPanel("bought-together", "Bought together", complements.items, "It shares no basket often enough yet."),
        ListPanel("new", "New and related", related.new, "No new items."),
      ],
    ),
  ];
}
