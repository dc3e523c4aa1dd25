// The rating buttons and the form that adds an item. Both require a worker started with --demo.
import { ApiError, postJson } from "./api.js";
import { ItemLink } from "./components.js";
import { createElement, getById, render } from "./dom.js";
import { formatTitle } from "./format.js";
import { getKafkaError } from "./health.js";

const RATING_COOLDOWN_MS = 700; // rendering pauses after a rating, so that rows do not move during a double click

const pendingRatingIds = new Set();
let noticeTimer;
let previousViewedDomain; // the form's domain is reset only when the viewed domain changes
let isSubmitting = false;
let draftItemId = null; // reused after a failure, so that a retry cannot create a second item

export const hasPendingRating = () => pendingRatingIds.size > 0;

// Shows `content` at the bottom of the viewport. A failure stays until it is dismissed or another event is sent.
function showNotice(content, isFailure = false) {
  clearTimeout(noticeTimer);
  getById("notice").hidden = false;
  getById("notice").classList.toggle("error", isFailure);
  render(getById("notice").querySelector("p"), content);
}

function hideNotice() {
  getById("notice").hidden = true;
}

// Posts `event` to /v1/demo/`kind`, reports progress in the notice, and returns whether it succeeded.
async function publishEvent(kind, event, description, successContent) {
  showNotice(`Sending ${description}…`);
  try {
    if (getKafkaError()) throw new ApiError(getKafkaError());
    await postJson(`demo/${kind}`, event);
  } catch (error) {
    showNotice(`Sending ${description} failed. ${error.message}`, true);
    return false;
  }
  showNotice(successContent);
  noticeTimer = setTimeout(hideNotice, 8000);
  return true;
}

// Returns a function that creates the Like and Dislike buttons of a list entry, for `userId`.
export function makeRatingButtonFactory(userId, overview) {
  const RatingButton = (entry, label, rating) => {
    async function onclick(click) {
      if (click.detail > 1 || pendingRatingIds.has(entry.item_id)) return;
      pendingRatingIds.add(entry.item_id);
      const event = { user_id: userId, item_id: entry.item_id, rating };
      const title = `“${formatTitle(entry)}”`;
      await publishEvent("ratings", event, `the rating of ${title}`, `${label}d ${title}.`);
      setTimeout(() => pendingRatingIds.delete(entry.item_id), RATING_COOLDOWN_MS);
    }
    return createElement("button", { onclick, "aria-label": `${label} ${formatTitle(entry)}` }, label);
  };
  return (entry) => {
    const scale = overview.domains.find(({ name }) => name === entry.domain)?.scale;
    return scale && [RatingButton(entry, "Like", scale[1]), RatingButton(entry, "Dislike", scale[0])];
  };
}

export function updateDemoForm({ demo, domains }, viewedDomain) {
  const select = getById("add").elements.domain;
  getById("demo").hidden = !demo;
  select.hidden = !domains.length;
  render(select, domains.map(({ name }) => createElement("option", { "data-key": name }, name)));
  if (viewedDomain !== previousViewedDomain && domains.some(({ name }) => name === viewedDomain)) select.value = viewedDomain;
  previousViewedDomain = viewedDomain;
}

getById("add").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (isSubmitting) return;
  isSubmitting = true;
  const { title, categories, domain } = event.target.elements;
  draftItemId ??= `added-${Date.now().toString(36)}`;
  const item = { item_id: draftItemId, domain: domain.value || undefined, title: title.value.trim(), categories: categories.value.split(",") };
  const successContent = ["Sent ", ItemLink(item), `. It will appear under New in ${domain.value || "its domain"}.`];
  if (await publishEvent("items", item, `“${formatTitle(item)}”`, successContent)) {
    draftItemId = null;
    title.value = "";
    categories.value = "";
  }
  isSubmitting = false;
});
// Ignore the second click of a double click: the form is empty by then, so it would show a validation error.
getById("add").querySelector("button").addEventListener("click", (click) => click.detail > 1 && click.preventDefault());
getById("notice").querySelector("button").addEventListener("click", hideNotice);
