// The selected episode and step, and the controls.
const selection = { index: -1, timeline: null, step: 0, lastStep: 0 };
const charts = [getElement("value-chart"), getElement("action-chart")];
let playbackTimer = null, requestCount = 0;

function showFilterTabs(timelines) {
  const tabs = data.filters.map(name => {
    const { outcome } = timelines[name], attributes = { value: name, "aria-current": name === getFilterName() };
    return createElement("button", attributes, createOutcomeMark(outcome), data.filters.length > 1 ? `${name}: ${outcome}` : outcome);
  });
  getElement("filter-tabs").replaceChildren(...tabs);
}

/** Show the episode at `index`, at `step` or else at its first override. */
async function showEpisode(index, step) {
  setPlaying(false);
  const request = ++requestCount, timelines = index !== undefined && readTimelines(index), name = getFilterName();
  getElement("episode").hidden = !timelines;
  selection.index = index;
  if (!timelines) return renderRows();
  const timeline = await decodeTimeline(timelines[name]);
  if (request !== requestCount) return;
  showVideos(timelines, name);
  const lastStep = Math.max(timeline.stepCount, ...videoPanels.map(panel => panel.timeline.stepCount));
  Object.assign(selection, { timeline, lastStep, step: step ?? listOverrideSpans(timeline)[0]?.start ?? 0 });
  getElement("episode-title").textContent = `Episode ${formatEpisodeName(index)}`;
  getElement("step").max = lastStep;
  setOptions("dimension", timeline.proposed.map((_, dimension) => [dimension, getActionName(dimension)]));
  getElement("dimension").value = findMostCorrectedDimension(timeline);
  showFilterTabs(timelines);
  drawCharts();
  scrollToEpisode(index);
}

function drawCharts() {
  if (!selection.timeline || getElement("episode").hidden) return;
  drawValueChart(selection.timeline, selection.lastStep);
  drawActionChart(selection.timeline, selection.lastStep, getElement("dimension").value);
  showStep(selection.step);
}

function showStep(step) {
  step = selection.step = clamp(Math.round(step), 0, selection.lastStep);
  getElement("step").value = step;
  getElement("position").textContent = `step ${step} of ${selection.lastStep}`;
  // The attribute `disabled` would remove the focus, and the keys would stop working.
  getElement("previous-override").setAttribute("aria-disabled", findOverride(-1) < 0);
  getElement("next-override").setAttribute("aria-disabled", findOverride(1) < 0);
  charts.forEach(svg => moveCursor(svg, step / selection.lastStep));
  videoPanels.forEach(panel => panel.showStep(step));
  showDetails(selection.timeline, step, getFilterName());
}

/** Return the nearest overridden step in `direction`, which is 1 or -1, or -1 if there is none. */
function findOverride(direction) {
  const isCandidate = (reason, step) => reason && direction * (step - selection.step) > 0;
  return selection.timeline.stepReasons[direction > 0 ? "findIndex" : "findLastIndex"](isCandidate);
}

function pauseAtStep(step) {
  setPlaying(false);
  showStep(step);
}

function pauseAtOverride(direction) {
  if (findOverride(direction) >= 0) pauseAtStep(findOverride(direction));
}

function setPlaying(isPlaying) {
  clearInterval(playbackTimer);
  playbackTimer = null;
  getElement("play").textContent = isPlaying ? "Pause" : "Play";
  if (!isPlaying) return;
  const firstStep = selection.step < selection.lastStep ? selection.step : 0, startTime = performance.now();
  playbackTimer = setInterval(() => {
    showStep(firstStep + (performance.now() - startTime) / 1000 * data.controlRate);
    if (selection.step === selection.lastStep) setPlaying(false);
  }, 1000 / Math.min(data.controlRate, 30));
}

function applySelectors() {
  updateList();
  return listedIndices.includes(selection.index) ? showEpisode(selection.index, selection.step) : showEpisode(listedIndices[0]);
}

function moveInList(offset) {
  const index = listedIndices[listedIndices.indexOf(selection.index) + offset];
  if (index !== undefined) showEpisode(index);
}

function handleKey(event) {
  const handler = {
    ArrowLeft: () => pauseAtStep(selection.step - (event.shiftKey ? 10 : 1)),
    ArrowRight: () => pauseAtStep(selection.step + (event.shiftKey ? 10 : 1)),
    ArrowUp: () => moveInList(-1),
    ArrowDown: () => moveInList(1),
    p: () => pauseAtOverride(-1),
    n: () => pauseAtOverride(1),
  }[event.key.length === 1 ? event.key.toLowerCase() : event.key];
  if (!handler || event.target.matches("select") || event.ctrlKey || event.metaKey || event.altKey || getElement("episode").hidden) return;
  event.preventDefault();
  handler();
}

/** Call `onSelect` with the value of a clicked button in the element `id`. The buttons are replaced, so they lose the focus. */
function handleButtons(id, onSelect) {
  getElement(id).onclick = event => {
    const button = event.target.closest("button");
    getElement("explorer").focus({ preventScroll: true });
    if (button) onSelect(button.value);
  };
}

handleButtons("episode-list", index => showEpisode(Number(index)));
handleButtons("filter-tabs", name => {
  getElement("filter").value = name;
  updateList();
  showEpisode(selection.index, selection.step);
});
for (const id of ["filter", "outcome", "unfiltered-outcome", "reason"]) getElement(id).onchange = applySelectors;
for (const svg of charts) enableScrubbing(svg, fraction => pauseAtStep(fraction * selection.lastStep));
getElement("episode-list").onscroll = () => renderRows(selection.index);
getElement("dimension").onchange = drawCharts;
getElement("step").oninput = event => pauseAtStep(event.target.valueAsNumber);
getElement("play").onclick = () => setPlaying(playbackTimer === null);
getElement("previous-override").onclick = () => pauseAtOverride(-1);
getElement("next-override").onclick = () => pauseAtOverride(1);
getElement("explorer").onkeydown = handleKey;
new ResizeObserver(drawCharts).observe(charts[0].parentElement);

setOptions("filter", data.filters.map(name => [name, name]));
getElement("filter").value = data.initialFilter;
for (const id of ["filter", "unfiltered-outcome"]) getElement(id).parentElement.hidden = data.filters.length === 1;
updateList();
const hasVideoOfFailure = timelines => Object.values(timelines).some(({ outcome, hasVideo }) => outcome === "fail" && hasVideo);
showEpisode(Math.max(data.episodes.findIndex(hasVideoOfFailure), 0));
