// The table of recent dead-letter records.
import { getJson } from "./api.js";
import { Note, Table } from "./components.js";
import { createElement, getById, render } from "./dom.js";
import { formatCount, formatRelativeTime } from "./format.js";
import { getKafkaError, renderDeadLetterCount } from "./health.js";

function DeadLetterTable({ letters: records, total }) {
  if (!records.length) return Note("None.");
  const Cells = ({ time, reason, value, topic, partition, offset }) => [
    createElement("span", { title: time }, formatRelativeTime(time)),
    reason,
    createElement("code", {}, value),
    `${topic} ${partition}:${offset}`,
  ];
  return [
    Table("Dead letters", ["Time", "Cause", "Value", "Topic, partition:offset"], records.map(Cells)),
    total > records.length && Note(`The newest ${records.length} of ${formatCount(total)}.`),
  ];
}

export async function refreshDeadLetters() {
  // During a Kafka outage, the request would block a worker thread until the Kafka client times out.
  const response = getKafkaError() ? new Error(getKafkaError()) : await getJson("dead-letters").catch((error) => error);
  const hasFailed = response instanceof Error;
  renderDeadLetterCount(hasFailed ? null : response.total);
  render(getById("dead-letters"), hasFailed ? Note(`They cannot be read. ${response.message}`) : DeadLetterTable(response));
}
