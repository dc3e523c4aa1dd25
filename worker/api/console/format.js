// Formats numbers, times and titles for display.

const TIME_UNITS = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]]; // [seconds, symbol]

const findTimeUnit = (seconds) => TIME_UNITS.find(([unitSeconds]) => seconds >= unitSeconds);

export const formatCount = (number) => Math.round(number).toLocaleString("en");
export const formatQuantity = (number, noun) => `${formatCount(number)} ${noun}${Math.round(number) === 1 ? "" : "s"}`;
export const truncate = (text, maxLength = 120) => ([...text].length > maxLength ? `${[...text].slice(0, maxLength).join("")}…` : text);
export const formatTitle = (item) => truncate(item.title || item.item_id);

export function formatDuration(seconds) {
  const [unitSeconds, symbol] = findTimeUnit(seconds) ?? [0.001, "ms"];
  return `${Number((seconds / unitSeconds).toPrecision(2))} ${symbol}`;
}

// Returns the age of `isoTime`, or its date if it is in the future or at least 14 days old.
export function formatRelativeTime(isoTime) {
  const ageSeconds = (Date.now() - Date.parse(isoTime)) / 1000;
  if (Math.abs(ageSeconds) < 60) return "just now";
  const [unitSeconds, symbol] = findTimeUnit(ageSeconds) ?? [];
  return unitSeconds && ageSeconds < 14 * 86400 ? `${Math.floor(ageSeconds / unitSeconds)} ${symbol} ago` : isoTime.slice(0, 10);
}
