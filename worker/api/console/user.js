// The user view: one user's profile, history, impressions and lists.
import { getJson, ignoreNotFound } from "./api.js";
import { Badge, buildFragment, Caption, Columns, FieldList, Heading, ItemLink, Note, Panel, Row, RowList, UserLink, Warning } from "./components.js";
import { makeRatingButtonFactory } from "./demo.js";
import { createElement } from "./dom.js";
import { formatCount, formatQuantity, formatRelativeTime, truncate } from "./format.js";
import { ImpressionsPanel } from "./impressions.js";
import { getSelectedList, LIST_PARAMETERS, ListPanel, ListTabs } from "./lists.js";

function HistoryPanel(history, overview) {
  const HistoryRow = (entry) => {
    const maxRating = overview.domains.find(({ name }) => name === entry.domain)?.scale[1];
    const feedback = entry.rating === null ? "viewed" : `rated ${entry.rating}${maxRating ? ` of ${maxRating}` : ""}`;
    const details = [
      entry.domain,
      formatRelativeTime(entry.time),
      entry.count > 1 && `${entry.count} times`,
      ![1, entry.count].includes(entry.weight) && `weight ${entry.weight}`,
    ];
    return Row(entry.item_id, [ItemLink(entry), Caption(details.filter(Boolean).join(" · "))], createElement("span", {}, feedback));
  };
  return Panel(
    "history",
    "History",
    RowList(history.entries.map(HistoryRow), "No views or ratings."),
    history.total > history.entries.length && Note(`The newest ${history.entries.length} of ${formatCount(history.total)}.`),
    history.unknown > 0 && Note(`And ${formatQuantity(history.unknown, "unknown or deleted item")}.`),
  );
}

function ProfilePanels({ interests, attributes, merged }) {
  const hasAttributes = Object.keys(attributes).length > 0;
  return [
    (interests.length > 0 || hasAttributes) &&
      Panel("profile", "Profile", interests.length > 0 && FieldList({ interests }), hasAttributes && FieldList(attributes)),
    merged.length > 0 && Panel("merged", "Logged in from", RowList(merged.map((id) => Row(id, truncate(id))))),
  ];
}

async function loadUnknownUserView(userId, overview) {
  const similarUsers = userId.trim() ? (await getJson("users", { text: userId, size: 5 })).users : [];
  const startLink = createElement("a", { href: buildFragment({ user: userId, start: "yes" }) }, "Start this user by rating an item");
  return [
    Heading("No such user"),
    Warning("There is no user “", createElement("bdi", { class: "id" }, truncate(userId)), "”. Ids are exact, in case and in spaces."),
    similarUsers.length > 0 && Panel("users", "Did you mean", RowList(similarUsers.map((user) => Row(user.user_id, UserLink(user.user_id))))),
    overview.demo && createElement("p", {}, startLink),
  ];
}

export async function loadUserView(route, overview) {
  const { user, start } = route;
  const profile = await getJson("profile", { user }).catch(ignoreNotFound);
  if (!profile && !(start && overview.demo)) return loadUnknownUserView(user, overview);

  const selectedList = getSelectedList(route, overview);
  const [history, { impressions }, list] = await Promise.all([
    getJson("history", { user }),
    getJson("impressions", { user }),
    selectedList ? getJson("user", { user, ...selectedList, ...LIST_PARAMETERS }) : { items: [], new: [] },
  ]);
  const createButtons = overview.demo ? makeRatingButtonFactory(user, overview) : undefined;
  const listTitle = list.source === "personal" ? "Recommended" : "Popular, for want of a history";
  return [
    Heading(
      truncate(user),
      list.variant && Badge(`variant ${list.variant}`),
      createElement("span", { class: "muted" }, profile ? `active ${formatRelativeTime(profile.active_at)}` : "does not exist until you rate an item"),
      ListTabs(overview, selectedList, start ? { user, start } : { user }),
    ),
    profile && profile.user_id !== user && Note("This visitor has logged in as ", UserLink(profile.user_id), ", whose history and lists these are."),
    Columns(
      [profile && ProfilePanels(profile), HistoryPanel(history, overview), ImpressionsPanel(impressions)],
      ListPanel("items", listTitle, list.items, "Nothing qualifies.", createButtons),
      ListPanel("new", "New", list.new, "No new items.", createButtons),
    ),
  ];
}
