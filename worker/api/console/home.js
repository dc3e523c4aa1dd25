// The home view: recent users, the catalogue's domains, and popular, trending and new items.
import { getJson } from "./api.js";
import { Caption, Columns, Heading, ItemLink, Panel, Row, RowList, UserLink } from "./components.js";
import { createElement } from "./dom.js";
import { formatCount, formatQuantity, formatRelativeTime } from "./format.js";
import { getSelectedList, LIST_PARAMETERS, ListPanel, ListTabs } from "./lists.js";

export const UserRow = (user) => Row(user.user_id, UserLink(user.user_id), createElement("span", {}, formatRelativeTime(user.active_at)));

const TrendingRow = (item) =>
  Row(item.item_id, [ItemLink(item), Caption(`${item.domain} · about ${formatQuantity(item.recent_likes, "like")} in a day`)]);
const DomainRow = (domain) =>
  Row(domain.name, domain.name, createElement("span", {}, `${formatQuantity(domain.items, "item")}, ${formatCount(domain.new)} new`));

export async function loadHomeView(route, overview) {
  const selectedList = getSelectedList(route, overview);
  const [recent, trending, popular] = await Promise.all([
    getJson("users", { size: 10 }),
    getJson("trending", { size: 5 }),
    selectedList ? getJson("popular", { ...selectedList, ...LIST_PARAMETERS }) : { items: [], new: [] },
  ]);
  return [
    Heading("Everyone", ListTabs(overview, selectedList)),
    Columns(
      [
        Panel("users", "Recent users", RowList(recent.users.map(UserRow), "No user has sent an event yet.")),
        Panel("domains", "Catalogue", RowList(overview.domains.map(DomainRow), "No item has arrived yet.")),
      ],
      ListPanel("items", "For a newcomer", popular.items, "Nothing qualifies."),
      [
        Panel("trending", "Trending", RowList(trending.items.map(TrendingRow), "No item has had several likes in the last day.")),
        ListPanel("new", "New", popular.new, "No new items."),
      ],
    ),
  ];
}
