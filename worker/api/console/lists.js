// Recommendation lists with their explanations, and the tabs that select a list.
import { Badge, buildFragment, Caption, ItemLink, Panel, Row, RowList } from "./components.js";
import { createElement } from "./dom.js";

export const LIST_PARAMETERS = { size: 10, why: true };

const formatScore = (number) => String(Number(number.toPrecision(3)));

function ScoreBreakdown({ score, why }) {
  const signals = Object.entries(why?.signals ?? {}).slice(0, 6);
  const signalsText = signals.map(([signal, contribution]) => `${signal.replaceAll("_", " ")} ${formatScore(contribution)}`).join(", ");
  const text = [typeof score === "number" && `score ${formatScore(score)}`, signalsText].filter(Boolean).join(": ");
  return text && createElement("small", { class: "scores" }, text);
}

// `createButtons(entry)` returns the buttons of an entry's row.
export function ListPanel(id, title, entries, emptyText, createButtons = () => []) {
  const isMultiDomain = new Set(entries.map((entry) => entry.domain)).size > 1;
  const EntryRow = (entry) => {
    const badges = [isMultiDomain && Badge(entry.domain), entry.is_new && id !== "new" && Badge("new")];
    return Row(entry.item_id, [ItemLink(entry), badges, entry.why && Caption(entry.why.text), ScoreBreakdown(entry)], createButtons(entry));
  };
  return Panel(id, title, RowList(entries.map(EntryRow), emptyText));
}

// Returns the API parameters of the route's named list or domain (by default the first), or null if there is no domain.
export function getSelectedList({ list, domain }, overview) {
  if (list) return { list };
  const name = domain || overview.domains[0]?.name;
  return name ? { domain: name } : null;
}

export function ListTabs(overview, selectedList, baseRoute = {}) {
  const domains = overview.domains.map(({ name }) => name);
  const namedLists = overview.lists.filter((name) => !domains.includes(name));
  const Tab = (kind, name) => {
    const href = buildFragment({ ...baseRoute, [kind]: name });
    return createElement("a", { href, class: kind, "aria-current": selectedList?.[kind] === name && "page" }, name);
  };
  const tabs = [domains.map((name) => Tab("domain", name)), namedLists.map((name) => Tab("list", name))];
  return createElement("nav", { class: "tabs", "aria-label": "List" }, tabs);
}
