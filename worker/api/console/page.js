// Entry point: registers the event listeners and polls the worker while the page is visible.
import { buildFragment } from "./components.js";
import { refreshDeadLetters } from "./dead_letters.js";
import { getById } from "./dom.js";
import { refreshHealth } from "./health.js";
import { refreshView } from "./views.js";

async function poll(refresh, intervalSeconds) {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(poll, intervalSeconds * 1000, refresh, intervalSeconds);
  }
}

getById("search").addEventListener("submit", (event) => {
  event.preventDefault();
  location.hash = buildFragment({ search: event.target.elements.text.value });
});
addEventListener("hashchange", refreshView);

poll(refreshView, 1);
poll(refreshHealth, 1);
poll(refreshDeadLetters, 5);
