"use strict";
// Draws each route's SVG charts. One unit across is one tick (one second), and the height is 100.

const OUTCOMES = ["served", "refused", "failed", "ignored", "abandoned"];
const REASONS = {
  concurrency: "at its cap",
  queue_full: "queue full",
  queue_timeout: "waited too long",
  overload: "overload",
  circuit_open: "breaker open",
  rate_limit: "rate limit",
  client_concurrency: "one client's cap",
  isolated: "isolated",
  deadline: "out of time",
};
const BARS = ["served", ...Object.keys(REASONS), "failed", "ignored", "abandoned"];

const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
const rateOf = (point, name) =>
  name === "refused" ? sum(Object.keys(REASONS).map((reason) => rateOf(point, reason))) : point?.rates[name] ?? 0;

function formatRate(value) {
  return `${value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 })}/s`;
}

function formatDuration(seconds) {
  if (seconds == null) return "–";
  const [value, unit] = seconds < 1 ? [seconds * 1000, "ms"] : [seconds, "s"];
  return `${+value.toFixed(value < 10 ? 1 : 0)} ${unit}`;
}

// Rounds up to a number that reads well at the top of an axis.
function axisMaximum(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 1.5, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value) * power;
}

function svgPath(className, d) {
  const path = document.createElementNS("http://www.w3.org/2000/svg", "path");
  path.setAttribute("class", className);
  path.setAttribute("d", d);
  return path;
}

function barPath(x, top, height, width = 1) {
  return `M${x + (1 - width) / 2} ${top}h${width}v${height}h${-width}z`;
}

// Draws `shapes` over bands that mark when the breaker was open and the server overloaded.
// `view` holds the first tick, the number of ticks, those of overload, and the chosen one if any.
function drawChart(figure, points, view, topLabel, shapes, captions) {
  const bands = ["open", "forced_open", "half_open"].map((state) => {
    const during = points.filter((point) => point.state === state);
    return svgPath(`band ${state}`, during.map((p) => barPath(p.tick - view.first, 0, 100)).join(""));
  });
  bands.push(svgPath("overloaded", view.overloadedAt.map((tick) => barPath(tick - view.first, 0, 7)).join("")));
  const isHovered = view.hoveredTick != null;
  const cursor = svgPath("cursor", isHovered ? barPath(view.hoveredTick - view.first, 0, 100) : "");
  const svg = figure.querySelector("svg");
  svg.setAttribute("viewBox", `0 0 ${view.ticks} 100`);
  svg.replaceChildren(...bands.slice(0, -1), ...shapes, bands.at(-1), cursor);
  figure.querySelector(".top").textContent = topLabel;
  figure.querySelectorAll("figcaption b").forEach((b, i) => (b.textContent = captions[i]));
  const [start, end] = figure.querySelector(".axis").children;
  start.textContent = `${view.ticks} s ago`;
  end.textContent = isHovered ? `figures of ${view.first + view.ticks - 1 - view.hoveredTick} s ago` : "now";
}

// Returns the point under the pointer, or else the latest.
function captionPoint(points, view) {
  return points.findLast((p) => p.tick === (view.hoveredTick ?? view.first + view.ticks - 1));
}

function drawRequests(figure, points, view) {
  const maximum = axisMaximum(Math.max(1, ...points.map((p) => sum(BARS.map((name) => rateOf(p, name))))));
  const tops = points.map(() => 100);
  const bars = BARS.map((outcome) => {
    const columns = points.map((point, i) => {
      const height = (100 * rateOf(point, outcome)) / maximum;
      return height ? barPath(point.tick - view.first, (tops[i] -= height), height, 0.8) : "";
    });
    return svgPath(`bars ${outcome in REASONS ? "refused " : ""}${outcome}`, columns.join(""));
  });
  const shown = captionPoint(points, view);
  drawChart(figure, points, view, formatRate(maximum), bars, OUTCOMES.map((name) => formatRate(rateOf(shown, name))));
}

function drawLatency(figure, points, view) {
  const maximum = axisMaximum(Math.max(0.001, ...points.map((point) => Math.max(point.p99, point.mean) * 1.05)));
  const names = ["mean", "p99"];
  const lines = names.map((name) => {
    // A second without responses, or without a sample, is a gap, not a latency of zero.
    const steps = points.map((point, i) => {
      if (point[name] == null) return "";
      const at = `${point.tick - view.first + 0.5} ${100 - (100 * point[name]) / maximum}`;
      return points[i - 1]?.[name] == null || points[i - 1].tick < point.tick - 1 ? `M${at}h0` : `L${at}`;
    });
    return svgPath(`line ${name}`, steps.join(""));
  });
  const shown = captionPoint(points, view);
  drawChart(figure, points, view, formatDuration(maximum), lines, names.map((name) => formatDuration(shown?.[name])));
}
