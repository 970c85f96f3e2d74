// The embedded data, which payload.py writes.
const data = JSON.parse(document.getElementById("explorer-data").textContent);

const REASONS = {
  avoid: { label: "Avoid constraint", color: "#7b52b9" },
  fallback: { label: "No admissible action", color: "#c2267d" },
  nominal: { label: "Steered by the nominal value", color: "#2f7fd1" },
  lookahead: { label: "Steered by look-ahead", color: "#3d9b4f" },
  action_limits: { label: "Action limits", color: "#8a6d3b" },
  stop: { label: "Holding position", color: "#d9730d" },
  fault: { label: "Fault", color: "#1d232b" },
  unrecorded: { label: "Reason not recorded", color: "#6b7480" },
};

const MIN_AXIS_RANGE = 1e-6;  // a smaller variation is rounding error

const decodeBase64 = text => Uint8Array.from(atob(text), character => character.charCodeAt(0));

/** Return the timelines of the episode at `index` with all their fields, by the filter's name. */
function readTimelines(index) {
  const details = JSON.parse(document.getElementById("episode-details").childNodes[index].data);
  return Object.fromEntries(data.filters.map(name => [name, { ...data.episodes[index][name], ...details[name] }]));
}

/** Return `timeline` with its columns, each of `stepCount + 1` numbers. This is the inverse of `encode_steps`. */
async function decodeTimeline(timeline) {
  const stream = new Blob([decodeBase64(timeline.steps)]).stream().pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  const count = bytes.length / 3, length = timeline.stepCount + 1;
  const bits = Uint32Array.from({ length: count }, (_, i) => bytes[i] << 8 | bytes[count + i] << 16 | bytes[2 * count + i] << 24);
  const numbers = new Float32Array(bits.buffer);
  const [reasonIndices, ...columns] = Array.from({ length: count / length }, (_, i) => numbers.subarray(i * length, (i + 1) * length));
  const actions = columns.slice(data.numberColumns.length);
  return {
    ...timeline,
    ...Object.fromEntries(data.numberColumns.map((name, index) => [name, columns[index]])),
    stepReasons: Array.from(reasonIndices, index => timeline.reasons[index] ?? ""),
    proposed: actions.slice(0, actions.length / 2),
    selected: actions.slice(actions.length / 2),
  };
}

/** Return each sequence of consecutive overrides that have one reason, with an exclusive `end`. */
function listOverrideSpans(timeline) {
  const spans = [];
  timeline.stepReasons.forEach((reason, step) => {
    if (reason && reason === timeline.stepReasons[step - 1]) spans.at(-1).end++;
    else if (reason) spans.push({ reason, start: step, end: step + 1 });
  });
  return spans;
}

/** Return the lowest and the highest finite number in `columns`. */
function computeRange(columns) {
  let low = Infinity, high = -Infinity;
  for (const column of columns) for (const x of column) if (Number.isFinite(x)) [low, high] = [Math.min(low, x), Math.max(high, x)];
  return high - low > MIN_AXIS_RANGE ? [low, high] : low <= high ? [low - 1, high + 1] : [-1, 1];
}

/** Return the action dimension with the largest corrections, relative to its bounds if those are known. */
function findMostCorrectedDimension({ proposed, selected }) {
  const totals = proposed.map((column, index) =>
    column.reduce((sum, x, step) => sum + (Math.abs(selected[index][step] - x) || 0), 0) / (data.actionRanges[index] || 1));
  return totals.indexOf(Math.max(...totals));
}

const getActionName = index => data.actionNames[index] ?? `action[${index}]`;
const getActionLabels = timeline => timeline.isShadow ? ["Executed", "Filter's choice"] : ["Proposed", "Executed"];
