// Charts over the steps of one episode. Both have the same horizontal axis as the slider.
const CHART_PADDING = { left: 44, right: 8, top: 16, bottom: 18 };  // pixels
const FAILURE_COLOR = "#d1495b";

const getPlotWidth = svg => svg.clientWidth - CHART_PADDING.left - CHART_PADDING.right;

/** Return at most `count + 1` round numbers between `low` and `high`. */
function computeTicks(low, high, count) {
  const magnitude = 10 ** Math.floor(Math.log10((high - low) / count));
  const interval = magnitude * [1, 2, 5, 10].find(factor => factor * magnitude * count >= high - low);
  const first = Math.ceil(low / interval);
  return Array.from({ length: Math.floor(high / interval) - first + 1 }, (_, i) => +((first + i) * interval).toPrecision(6));
}

/** Draw the lines `series` of `timeline` from step 0 to `lastStep`, and return their legend entries. */
function drawChart(svg, timeline, lastStep, series) {
  series = series.filter(({ values }) => values.some(Number.isFinite));
  const { left, top } = CHART_PADDING, bottom = svg.clientHeight - CHART_PADDING.bottom, width = getPlotWidth(svg);
  const [low, high] = computeRange(series.map(({ values }) => values));
  const getX = step => left + width * clamp(step / lastStep, 0, 1);
  const getY = value => bottom - 5 - (bottom - top - 10) * (value - low) / (high - low);
  const shapes = [];
  for (const { reason, start, end } of listOverrideSpans(timeline)) {
    const band = { x: getX(start - 0.5), width: Math.max(getX(end - 0.5) - getX(start - 0.5), 1), fill: REASONS[reason].color };
    shapes.push(createShape("rect", { ...band, y: top, height: bottom - top, opacity: 0.13 }));
    shapes.push(createShape("rect", { ...band, y: top - 10, height: 10, "data-reason": reason }));
  }
  for (const tick of computeTicks(low, high, Math.round((bottom - top) / 28))) {
    shapes.push(createShape("path", { d: `M${left},${getY(tick)}h${width}`, stroke: tick ? "#e3e6ea" : "#8d96a3" }));
    shapes.push(createShape("text", { x: left - 5, y: getY(tick) + 4, "text-anchor": "end" }, tick));
  }
  for (const tick of computeTicks(0, lastStep, Math.round(width / 50)).filter(Number.isInteger)) {
    shapes.push(createShape("text", { x: getX(tick), y: bottom + 14, "text-anchor": tick === lastStep ? "end" : "middle" }, tick));
  }
  shapes.push(createShape("text", { x: left - 12, y: bottom + 14, "text-anchor": "end" }, "step"));
  for (const { values, color, lineWidth = 1.8, dashes = "", isDotted } of series) {
    const commands = Array.from(values, (value, step) => {
      if (!Number.isFinite(value)) return "";
      return `${isDotted || !Number.isFinite(values[step - 1]) ? "M" : "L"}${getX(step).toFixed(1)},${getY(value).toFixed(1)}h0`;
    });
    const style = { stroke: color, "stroke-width": lineWidth, "stroke-dasharray": dashes, "stroke-linecap": "round", "stroke-linejoin": "round" };
    shapes.push(createShape("path", { d: commands.join(""), fill: "none", ...style }));
  }
  const createMarker = (x, attributes) => createShape("path", { d: `M${x},2V${bottom}`, ...attributes });
  if (timeline.firstFailure !== null) shapes.push(createMarker(getX(timeline.firstFailure), { stroke: FAILURE_COLOR, "stroke-width": 3 }));
  svg.replaceChildren(...shapes, createMarker(left, { stroke: "#1d232b", class: "cursor" }));
  return series.map(({ label, color, isDotted }) => createLegendEntry(label, color, isDotted ? "dot" : "line"));
}

const createLegendEntry = (label, color, shape = "") =>
  createElement("span", {}, createElement("i", { class: shape, style: `background: ${color}` }), label);

function drawValueChart(timeline, lastStep) {
  const overriddenValues = timeline.proposed_value.map((value, step) => timeline.stepReasons[step] ? value : NaN);
  const entries = drawChart(getElement("value-chart"), timeline, lastStep, [
    { label: "margin ℓ", values: timeline.margin, color: "#b4bbc4", lineWidth: 4 },
    { label: "threshold ε", values: timeline.threshold, color: "#d9950f", dashes: "5 4" },
    { label: "nominal value", values: timeline.nominal_value, color: "#7fb2e5", lineWidth: 1.2 },
    { label: "value V", values: timeline.value, color: "#00798c" },
    { label: "Q of a rejected action", values: overriddenValues, color: "#3b1f6e", lineWidth: 4, isDotted: true },
  ]);
  for (const reason of timeline.reasons.filter(Boolean)) entries.push(createLegendEntry(REASONS[reason].label, REASONS[reason].color));
  if (timeline.firstFailure !== null) entries.push(createLegendEntry(`failure at step ${timeline.firstFailure}`, FAILURE_COLOR, "line"));
  getElement("value-legend").replaceChildren(...entries);
}

function drawActionChart(timeline, lastStep, dimension) {
  const [proposedLabel, selectedLabel] = getActionLabels(timeline);
  getElement("action-legend").replaceChildren(...drawChart(getElement("action-chart"), timeline, lastStep, [
    { label: proposedLabel, values: timeline.proposed[dimension], color: "#b4bbc4", lineWidth: 4 },
    { label: selectedLabel, values: timeline.selected[dimension], color: "#1d232b", lineWidth: 1.4 },
  ]));
}

function moveCursor(svg, fraction) {
  svg.querySelector(".cursor").setAttribute("transform", `translate(${fraction * getPlotWidth(svg)})`);
}

/** Call `onScrub` with the pointer's fraction of the horizontal axis, while it is pressed on `svg`. */
function enableScrubbing(svg, onScrub) {
  svg.onpointermove = event => {
    if (svg.hasPointerCapture(event.pointerId)) onScrub((event.clientX - svg.getBoundingClientRect().left - CHART_PADDING.left) / getPlotWidth(svg));
  };
  svg.onpointerdown = event => {
    svg.setPointerCapture(event.pointerId);
    svg.onpointermove(event);
  };
}
