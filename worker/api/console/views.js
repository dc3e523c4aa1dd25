// The router: renders and refreshes the view that the URL fragment selects.
import { getJson } from "./api.js";
import { Heading, Note, Warning } from "./components.js";
import { hasPendingRating, updateDemoForm } from "./demo.js";
import { getById, render } from "./dom.js";
import { renderModel } from "./health.js";
import { loadHomeView } from "./home.js";
import { loadItemView } from "./item.js";
import { loadResultsView } from "./results.js";
import { loadSearchView } from "./search.js";
import { loadUserView } from "./user.js";

const VIEW_LOADERS = { user: loadUserView, item: loadItemView, search: loadSearchView, results: loadResultsView };
const REFRESH_INTERVAL_SECONDS = { search: 60, results: 15 }; // for views that are expensive to compute
const NEW_ROW_KEYFRAME = { offset: 0, backgroundColor: "rgb(245 154 98 / 30%)" };

let latestRequestId = 0; // so that a slow response cannot overwrite a later one
let currentViewKey = null; // the view's name and its user, item or search text
let renderedHash = null; // null while loading, and after a failure
let nextRefreshMs = 0;

async function loadContent(route, loadView) {
  const overview = await getJson("overview");
  renderModel(overview);
  updateDemoForm(overview, route.domain);
  return loadView(route, overview);
}

export async function refreshView() {
  const hash = location.hash;
  const requestId = ++latestRequestId;
  const target = getById("view");
  const route = Object.fromEntries(new URLSearchParams(hash.slice(1)));
  const viewName = Object.keys(VIEW_LOADERS).find((name) => route[name]);
  if (renderedHash === hash && performance.now() < nextRefreshMs) return;
  const viewKey = `${viewName} ${route[viewName]}`;
  if (viewKey !== currentViewKey) {
    currentViewKey = viewKey;
    resetView(target);
  }

  const content = await loadContent(route, VIEW_LOADERS[viewName] ?? loadHomeView).catch((error) => error);
  if (requestId !== latestRequestId || (renderedHash === hash && hasPendingRating())) return;
  const hasFailed = content instanceof Error;
  // If a refresh fails, keep the previous content and mark it as stale.
  const isStale = hasFailed && renderedHash === hash && content.status !== 404;
  render(getById("stale"), isStale && Warning(`What follows is out of date. ${content.message}`));
  if (isStale) return;

  const insertedNodes = render(target, hasFailed ? [Heading("The look-up failed"), Warning(content.message)] : content);
  if (renderedHash === hash) insertedNodes.filter((node) => node.nodeName === "LI").forEach((node) => node.animate([NEW_ROW_KEYFRAME], 4000));
  renderedHash = hasFailed ? null : hash;
  nextRefreshMs = performance.now() + 1000 * (REFRESH_INTERVAL_SECONDS[viewName] ?? 0);
  target.style.minHeight = "";
  document.title = `${target.querySelector("h2").textContent} · Warmstart`;
}

// Replaces the content of `target` with a loading message, and moves focus and scroll position to its title.
function resetView(target) {
  const isInitialLoad = !target.hasChildNodes();
  renderedHash = null;
  target.style.minHeight = `${target.offsetHeight}px`; // prevents a layout shift
  render(getById("stale"), []);
  render(target, [Heading("Loading…"), Note("Asking the worker.")]);
  if (isInitialLoad) return;
  const title = target.querySelector("h2");
  title.focus({ preventScroll: true });
  const { top } = title.getBoundingClientRect();
  if (top < 0 || top > innerHeight / 2) title.scrollIntoView();
}
