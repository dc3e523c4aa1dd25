// The search view: the users and items that match the search text.
import { getJson } from "./api.js";
import { buildFragment, Caption, Heading, ItemLink, Note, Panel, Row, RowList } from "./components.js";
import { createElement } from "./dom.js";
import { formatCount, truncate } from "./format.js";
import { UserRow } from "./home.js";

const PAGE_SIZE = 20;

function ItemRow(item) {
  const details = truncate([item.item_id, ...(item.authors ?? [])].join(" · "));
  return Row(item.item_id, [ItemLink(item), Caption(details)], createElement("span", {}, item.domain));
}

function Pager(search, offset, total) {
  const PageLink = (label, pageOffset) => createElement("a", { href: buildFragment({ search, offset: pageOffset }), "data-key": label }, label);
  return createElement(
    "nav",
    { class: "tabs pager", "aria-label": "Pages" },
    createElement("span", {}, `${formatCount(offset + 1)} to ${formatCount(Math.min(offset + PAGE_SIZE, total))} of ${formatCount(total)}`),
    offset > 0 && PageLink("Previous", Math.max(offset - PAGE_SIZE, 0)),
    offset + PAGE_SIZE < total && PageLink("More", offset + PAGE_SIZE),
  );
}

export async function loadSearchView(route) {
  const text = route.search;
  const offset = /^\d{1,9}$/.test(route.offset) ? Number(route.offset) : 0;
  const [userMatches, itemMatches] = await Promise.all([
    getJson("users", { text, size: 5 }),
    getJson("search", { text, size: PAGE_SIZE, offset }),
  ]);
  return [
    Heading(`Results for “${truncate(text.trim())}”`),
    Panel(
      "users",
      "Users",
      RowList(userMatches.users.map(UserRow), "No user has that id, and no recent user id contains it."),
      userMatches.more && Note("There are more. Type more of the id."),
    ),
    Panel(
      "item-matches",
      "Items",
      itemMatches.total > PAGE_SIZE && Pager(text, offset, itemMatches.total),
      RowList(itemMatches.items.map(ItemRow), itemMatches.total ? "There are no further items." : "No item has that id, or those words in its title."),
    ),
  ];
}
