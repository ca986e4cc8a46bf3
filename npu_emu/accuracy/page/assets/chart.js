// A labelled plot in SVG, with one path for each series however many points it has.
"use strict";

const SVG = document.querySelector("svg").namespaceURI;
const CHART = { height: 220, left: 72, right: 16, top: 12, bottom: 42 };

function shape(tag, attributes, ...children) {
  return filled(document.createElementNS(SVG, tag), attributes, children);
}

/** Round numbers that cover `low` to `high` in about `count` steps of at least `leastStep`. */
function roundTicks(low, high, count, leastStep) {
  const rough = Math.max((high - low) / count, leastStep) || Math.abs(high) / count || 1;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.floor(low / step);
  const last = Math.max(Math.ceil(high / step), first + 1);
  return Array.from({ length: last - first + 1 }, (_, i) => (first + i) * step);
}

/** The least and the greatest finite number of `values`, or 0 and 1 if there is none. */
function extent(values) {
  const finite = values.filter(Number.isFinite);
  return finite.length ? [finite.reduce(least), finite.reduce(greatest)] : [0, 1];
}

/** The ticks and the scale of a vertical axis. What it cannot hold gets a line above or below. */
function verticalAxis({ kind, base, most = Infinity }, values) {
  const warp = (y) => (y > most ? Infinity : base ? Math.log(y) / Math.log(base) : y);
  const warped = values.map(warp);
  const [low, high] = extent(warped);
  const unit = kind === "bytes" ? 1024 ** byteUnit(high) : 1;
  const marks = roundTicks(low / unit, high / unit, 5, base ? 1 : 0).map((x) => x * unit);
  const labels = marks.map((mark) => {
    if (base === 10) return mark ? `1e${mark}` : "1";
    if (base && marks.some((x) => x > 19 || x < -4)) return `${base}^${mark}`;
    return formatted(kind === "bytes" ? kind : "number", base ? base ** mark : mark);
  });
  const linesBelow = Number(warped.includes(-Infinity));
  if (linesBelow) labels.unshift(base ? "0" : "-Inf");
  if (!warped.every((y) => y < Infinity)) labels.push(most < Infinity ? `> ${most}` : "Inf/NaN");

  const [last, span] = [labels.length - 1, CHART.height - CHART.top - CHART.bottom];
  const topOf = (line) => CHART.top + span * (1 - (line < last ? Math.max(line, 0) / last : 1));
  return {
    at: (y) => topOf(linesBelow + (warp(y) - marks[0]) / (marks[1] - marks[0])),
    ticks: labels.map((label, line) => ({ top: topOf(line), label })),
  };
}

function horizontalAxis(values, width) {
  const [low, high] = extent(values);
  const span = width - CHART.left - CHART.right - 16;
  const marks = roundTicks(low, high, Math.max(width / 110, 2), 1);
  return {
    at: (x) => CHART.left + 8 + span * (high > low ? (x - low) / (high - low) : 0.5),
    ticks: marks.filter((x) => low <= x && x <= high),
  };
}

/** The outline of a series. Dots that fall on the same pixel are drawn once. */
function outline(style, points) {
  const line = () => `M${points.map(({ left, top }) => `${left} ${top}`).join("L")}`;
  if (style === "line") return line();
  if (style === "area") return `${line()}V${CHART.height - CHART.bottom}H${points[0].left}Z`;
  const dots = points.map(({ left, top }) => `M${Math.round(left)} ${Math.round(top)}h0`);
  return [...new Set(dots)].join("");
}

function across(top, width, style) {
  return shape("path", { class: style, d: `M${CHART.left} ${top}H${width - CHART.right}` });
}

function axesOf(chart, x, y, width) {
  const [right, bottom] = [width - CHART.right, CHART.height - CHART.bottom];
  const text = (left, top, anchor, words, more) =>
    shape("text", { x: left, y: top, "text-anchor": anchor, ...more }, words);
  return [
    ...y.ticks.flatMap(({ top, label }) => [
      across(top, width, "grid"),
      text(CHART.left - 6, top + 4, "end", label),
    ]),
    ...x.ticks.map((tick) => text(x.at(tick), bottom + 17, "middle", formatted("count", tick))),
    text((CHART.left + right) / 2, CHART.height - 5, "middle", chart.x.title),
    text(-(CHART.top + bottom) / 2, 11, "middle", chart.y.title, { transform: "rotate(-90)" }),
  ];
}

/** Let the pointer and the arrow keys pick a point of `svg`, which `tip` then describes. */
function addPicking(chart, svg, tip, points) {
  const ring = svg.appendChild(shape("circle", { class: "ring", r: 0 }));
  let picked = -1;

  function pick(position) {
    const point = points[(picked = position)];
    tip.hidden = !point;
    filled(ring, point ? { cx: point.left, cy: point.top, r: 6 } : { r: 0 }, []);
    if (!point) return;
    const place = chart.nameOf?.(point.x) ?? `${chart.x.title} ${formatted("count", point.x)}`;
    // The height of a stacked area includes those under it, so its remark gives its own size.
    const value = point.series.style === "area" ? "" : formatted(chart.y.kind, point.y);
    const about = [value, shortened(point.remark)].filter(Boolean).join(", ");
    tip.replaceChildren(element("b", {}, shortened(place)), `${point.series.name}: ${about}`);
    const room = svg.clientWidth - tip.offsetWidth;
    tip.style.left = `${Math.max(0, Math.min(point.left - tip.offsetWidth / 2, room))}px`;
    tip.style.top = `${point.top - tip.offsetHeight - 12}px`;
  }

  function pickNearest(event) {
    const box = svg.getBoundingClientRect();
    const [left, top] = [event.clientX - box.left, event.clientY - box.top];
    const distance = (i) => (points[i].left - left) ** 2 + (points[i].top - top) ** 2;
    pick(points.reduce((best, _, i) => (distance(i) <= distance(best) ? i : best), 0));
  }

  const open = () => points[picked] && chart.open?.(points[picked].x);
  svg.addEventListener("pointermove", pickNearest);
  svg.addEventListener("pointerleave", () => pick(-1));
  svg.addEventListener("blur", () => pick(-1));
  svg.addEventListener("click", (event) => {
    pickNearest(event);
    open();
  });
  svg.addEventListener("keydown", (event) => {
    const moves = { ArrowRight: 1, ArrowLeft: -1, End: points.length, Home: -points.length };
    if (event.key === "Enter") open();
    if (!(event.key in moves)) return;
    event.preventDefault();
    pick(Math.max(0, Math.min(picked + moves[event.key], points.length - 1)));
  });
}

function plot(chart, width, tip) {
  const points = chart.series.flatMap((series) =>
    series.points.map(([x, y, remark = ""]) => ({ x, y: parseNumber(y), remark, series })),
  );
  const x = horizontalAxis(points.map((point) => point.x), width);
  const heights = points.map((point) => point.y).concat(chart.limit?.y ?? [], chart.y.least ?? []);
  const y = verticalAxis(chart.y, heights);
  for (const point of points) Object.assign(point, { left: x.at(point.x), top: y.at(point.y) });
  const paths = chart.series.flatMap((series) => {
    const own = points.filter((point) => point.series === series);
    const styles = series.style === "line" && own.length <= 40 ? ["line", "dots"] : [series.style];
    const d = (style) => outline(style, own);
    return styles.map((style) => shape("path", { class: `${style} ${series.colour}`, d: d(style) }));
  });
  const label = `${chart.title}. The arrow keys go through its points.`;
  const attributes = { height: CHART.height, tabindex: 0, role: "img", "aria-label": label };
  const svg = shape("svg", attributes, ...axesOf(chart, x, y, width), ...paths);
  if (chart.limit) svg.append(across(y.at(chart.limit.y), width, "limit"));
  svg.classList.toggle("sparse", points.length < 80);
  svg.classList.toggle("opens", Boolean(chart.open));
  addPicking(chart, svg, tip, points.sort((a, b) => a.x - b.x));
  return svg;
}

/**
 * Add a plot to `parent`, unless it has no point. `chart` has:
 * - `title`, and the axes `x` and `y`, each with a `title`. `y` has the `kind` of its numbers, and
 *   may have a logarithm's `base`, a value to reach down to (`least`), and one to stop at (`most`).
 * - `series`, each with a `name`, a `colour`, `points` as [x, y] or [x, y, remark], and a `style`:
 *   "line", "area", "dots" or the larger "marks".
 * - Optionally a `limit` with a `name` and a `y`; `nameOf(x)`; and `open(x)`, for a click.
 */
function addChart(parent, chart) {
  chart = { ...chart, series: chart.series.filter((series) => series.points.length) };
  if (!chart.series.length) return;
  const key = ({ name, style = "limit", colour = "bad" }) =>
    element("span", {}, element("i", { class: `${style} ${colour}` }), name);
  const keys = chart.series.concat(chart.limit ?? []);
  const legend = element("span", { class: "legend" }, ...keys.map(key));
  const tip = element("div", { class: "tip", role: "status", hidden: "" });
  const area = element("div", { class: "plot" });
  const caption = element("figcaption", {}, element("h3", {}, chart.title), legend);
  parent.append(element("figure", { class: "card" }, caption, area));
  new ResizeObserver(() => {
    if (area.clientWidth) area.replaceChildren(plot(chart, area.clientWidth, tip), tip);
  }).observe(area);
}
