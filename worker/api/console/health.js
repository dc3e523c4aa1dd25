// The worker's readiness and the metric tiles at the top of the page.
import { getJson } from "./api.js";
import { Warning } from "./components.js";
import { getById, render } from "./dom.js";
import { formatCount, formatDuration, formatQuantity, formatRelativeTime } from "./format.js";

const MAX_SAMPLES = 60; // about one per second
const SLOW_RESPONSE_SECONDS = 2; // a ready worker responds faster
const TIMEOUT_SECONDS = 8; // a worker that can reach neither Kafka nor Redis responds in 6
const samples = []; // /v1/health responses, oldest first
let problems = [];

export const getKafkaError = () => problems.find(({ part }) => part === "kafka")?.message;

function renderMetric(id, value, caption, isError = false) {
  render(getById(id).querySelector("b"), value);
  render(getById(id).querySelector("small"), caption);
  getById(id).classList.toggle("error", isError);
}

function renderState(state, newProblems) {
  problems = newProblems;
  render(getById("health"), state);
  getById("health").classList.toggle("error", state !== "Ready");
  render(getById("problems"), problems.map(({ message }) => Warning(message)));
}

const computeEventRate = (from, to) => (to.events - from.events) / (to.seconds - from.seconds);

function renderThroughput(health) {
  const value = samples.length > 1 ? `${formatCount(computeEventRate(samples.slice(-5)[0], health))} events/s` : "–";
  renderMetric("throughput", value, `${formatCount(health.events)} since the start`);
  const rates = samples.slice(1).map((sample, index) => computeEventRate(samples[index], sample));
  const maxRate = Math.max(1, ...rates);
  const points = rates.map((rate, index) => `${(MAX_SAMPLES * index) / Math.max(rates.length - 1, 1)},${20 - (20 * rate) / maxRate}`);
  getById("throughput").querySelector("polyline").setAttribute("points", points.join(" "));
}

// `delays` is a cumulative histogram. Uses the ratings since the oldest sample, or all ratings if there are none.
function renderDelay({ delays }) {
  const recentBuckets = delays.map(({ seconds, ratings }, index) => ({ seconds, ratings: ratings - samples[0].delays[index].ratings }));
  const [buckets, period] = recentBuckets.at(-1).ratings ? [recentBuckets, ""] : [delays, ", since the start"];
  const ratingCount = buckets.at(-1).ratings;
  if (!ratingCount) return renderMetric("delay", "–", "no rating yet");
  const formatQuantile = (quantile) => {
    const { seconds } = buckets.find(({ ratings }) => ratings >= quantile * ratingCount);
    return seconds === null ? `over ${formatDuration(buckets.at(-2).seconds)}` : `≤ ${formatDuration(seconds)}`;
  };
  renderMetric("delay", formatQuantile(0.5), `median; p99 ${formatQuantile(0.99)}${period}`);
}

function renderBacklog({ lag, pending, refreshing, list_ages }) {
  renderMetric("lag", lag === null ? "unknown" : formatQuantity(lag, "event"), "waiting in Kafka");
  if (pending === null) return renderMetric("age", "unknown", "");
  if (!pending && !refreshing) return renderMetric("age", "Up to date", "with every change");
  const formatAge = (seconds) => formatDuration(Math.max(seconds, 1));
  const staleAges = Object.entries(list_ages).filter(([, seconds]) => seconds > 0);
  const caption = staleAges.map(([kind, seconds]) => `${kind.replace("_", " ")} ${formatAge(seconds)}`).join(", ");
  renderMetric("age", `${formatAge(Math.max(...Object.values(list_ages)))} behind`, caption || "being rewritten");
}

export async function refreshHealth() {
  const wasReady = getById("health").textContent === "Ready";
  const slowResponseTimer = wasReady && setTimeout(renderState, SLOW_RESPONSE_SECONDS * 1000, "Slow to answer", problems);
  const health = await getJson("health", {}, TIMEOUT_SECONDS).catch((error) => error);
  clearTimeout(slowResponseTimer);
  if (health instanceof Error) {
    ["throughput", "lag", "delay", "age"].forEach((id) => renderMetric(id, "–", ""));
    return renderState("No answer", [{ part: "worker", message: health.message }]);
  }
  renderState(health.ready ? "Ready" : "Not ready", health.problems);
  health.seconds = performance.now() / 1000;
  if (health.events < samples.at(-1)?.events) samples.length = 0; // the worker has restarted
  if (samples.push(health) > MAX_SAMPLES) samples.shift();
  renderThroughput(health);
  renderDelay(health);
  renderBacklog(health);
}

export function renderModel({ model, ranker, trained_at }) {
  renderMetric("model", `version ${model}`, `${ranker}, trained ${formatRelativeTime(trained_at)}`);
}

export function renderDeadLetterCount(total) {
  renderMetric("dead-letter-count", total === null ? "unknown" : formatCount(total), "unusable events", total > 0);
}
