// The results view: the conversion rate and lift of each list and experiment variant.
import { getJson } from "./api.js";
import { Badge, Caption, Heading, Note, Panel, Table } from "./components.js";
import { createElement } from "./dom.js";
import { formatCount, formatQuantity } from "./format.js";

const formatPercent = (fraction, signDisplay) => fraction.toLocaleString("en", { style: "percent", maximumFractionDigits: 1, signDisplay });
const formatLift = (fraction) => formatPercent(fraction, "exceptZero");
const formatAmount = (amount) => amount.toLocaleString("en", { maximumSignificantDigits: 3 });

function Estimate(estimate, format) {
  if (!estimate) return "–";
  const { value, low, high } = estimate;
  const interval = low !== null && high !== null && `${format(low)} to ${format(high)}`;
  return [format(value), interval && Caption(interval)];
}

const Variant = (result) => [result.variant || "everyone", result.is_control && result.variant !== "control" && Badge("the control")];
const Verdict = (verdict) => (verdict ? createElement("span", { class: ["better", "worse"].includes(verdict) && verdict }, verdict) : "–");

function TakeRateTable(title, results) {
  const Cells = (result) => [
    Variant(result),
    Verdict(result.verdict),
    Estimate(result.lift, formatLift),
    Estimate(result.take_rate, formatPercent),
    formatCount(result.users),
    formatCount(result.impressions),
  ];
  return Table(title, ["Variant", "Verdict", "Lift", "Take rate", "Users", "Impressions"], results.map(Cells));
}

function ObjectiveTable(title, results) {
  const OutcomeCells = (outcome) => (outcome ? [Estimate(outcome.per_user, formatAmount), Estimate(outcome.lift, formatLift)] : []);
  const Cells = (result) => [
    Variant(result),
    Verdict(result.verdict),
    ...OutcomeCells(result.conversions),
    ...OutcomeCells(result.value),
    Estimate(result.take_rate, formatPercent),
    formatCount(result.users),
  ];
  const valueHeadings = results[0].value ? ["Value per user", "Lift"] : [];
  return Table(title, ["Variant", "Verdict", "Conversions per user", "Lift", ...valueHeadings, "Take rate", "Users"], results.map(Cells));
}

function ResultsPanel([listName, results], index) {
  const title = listName || "No list named";
  return Panel(`results-${index}`, title, (results[0].conversions ? ObjectiveTable : TakeRateTable)(title, results));
}

export async function loadResultsView() {
  const { as_of, days, sample, results, objective } = await getJson("results", {}, 60);
  if (!results.length) {
    const example = createElement("code", {}, '{"op": "impression", "user_id": "ana", "items": ["b3", "b9"], "list": "home"}');
    return [Heading("Results"), Note("There are none until the site says what it has shown, with events such as ", example, ".")];
  }
  const period = `the ${formatQuantity(Math.ceil(days), "day")} up to ${new Date(as_of).toISOString().slice(0, 16).replace("T", " ")} UTC`;
  return [
    Heading("Results", createElement("span", { class: "muted" }, period, sample < 1 && `, from ${formatPercent(sample)} of users`)),
    [...Map.groupBy(results, ({ list }) => list)].map(ResultsPanel),
    objective && Note(`A conversion is a ${objective} basket, of any items, after the user was first shown the variant. The verdict is on conversions.`),
    Note("The take rate is the share of impressions after which the user viewed or liked one of their items. Lift compares with the control."),
    Note("Under each is its 95% interval, once there are enough users. Fix an experiment's end in advance: of many looks, one may favour a variant by chance."),
  ];
}
