import { loadImages, prefetchImages } from "./frames.js";

const POLL_INTERVAL_MS = 700, REQUEST_TIMEOUT_MS = 20_000, DEFAULT_RATE_HZ = 15;
const NO_CONNECTION = "The server does not respond. If it was restarted, open the new address that `latentcbf label` printed in its terminal.";
const $ = id => document.getElementById(id);
const clamp = (value, count) => Math.max(0, Math.min(value, count - 1));

let state = null;  // the server's last response
let index = 0, step = 0;  // the requested frame
let displayed = { index: -1, step: 0, sequence: 0 }, sequence = 0;  // the frame on the screen, which the counter names
let playback = null, pollTimer = null, requestQueue = Promise.resolve();
const errors = new Map(), visited = new Set();

const needsReview = episode => !episode.labelled || episode.estimated;
const getOnset = episode => episode.proposal?.step ?? episode.first_failure;
const getFrameLabel = (episode, t) =>
  !episode.labelled ? "unlabelled" : episode.failure_ranges.some(([start, stop]) => start <= t && t < stop) ? "failed" : "safe";
const formatOnset = onset => onset === null ? "safe" : `fails at ${onset}`;
const formatLabel = (episode, suffix) =>
  episode.labelled ? formatOnset(episode.first_failure) + (episode.estimated ? suffix : "") : "unlabelled";

function setError(key, message) {
  if (message) errors.set(key, message); else errors.delete(key);
  // An unsaved label's message already contains the cause of a failed request.
  const messages = [...new Set(errors.values())];
  $("error").textContent = messages.filter(text => !messages.some(other => other !== text && other.includes(text))).join("\n");
}

function renderList() {
  state.episodes.forEach((episode, i) => {
    const row = $("list").children[i] ?? $("list").appendChild(Object.assign(document.createElement("button"), { tabIndex: -1 }));
    if (!row.firstChild) row.append(document.createElement("span"), document.createElement("span"));
    row.onclick = () => { pausePlayback(); showFrame(i, 0); };
    row.firstChild.textContent = `${i}  ${episode.name}`;
    row.lastChild.textContent = formatLabel(episode, " (model)");
    row.lastChild.className = getFrameLabel(episode, episode.first_failure ?? 0) + (episode.estimated ? " model" : "");
  });
  const labelled = state.episodes.filter(episode => episode.labelled), modelCount = labelled.filter(episode => episode.estimated).length;
  $("progress").textContent = `${labelled.length} of ${state.episodes.length} labelled and saved` + (modelCount ? `; ${modelCount} are model-labelled` : "");
  $("remark").textContent = state.remark;
  $("next").disabled = !state.episodes.some(needsReview);
  Object.assign($("accept-all"), { hidden: !state.confident_count, textContent: `Accept ${state.confident_count} confident proposals` });
}

function renderEpisode() {
  const episode = state.episodes[index], { proposal } = episode, lastStep = episode.frame_count - 1;
  const toPercent = t => `${100 * Math.min(t, lastStep) / lastStep}%`;
  $("title").textContent = `Episode ${`${index}  ${episode.name}`.trim()}: ${formatLabel(episode, " (model-labelled)")}`;
  Object.assign($("slider"), { max: lastStep, value: step });
  $("timeline").replaceChildren($("mark"), ...episode.failure_ranges.map(([start, stop]) => {
    const range = Object.assign(document.createElement("span"), { className: "range" });
    Object.assign(range.style, { left: toPercent(start), width: toPercent(stop - 1 - start) });
    return range;
  }));
  $("mark").hidden = !needsReview(episode) || getOnset(episode) === null;
  $("mark").style.left = toPercent(getOnset(episode));
  $("jump").disabled = getOnset(episode) === null;
  $("accept").disabled = !proposal;
  $("proposal").textContent = proposal ? `The model proposes: ${formatOnset(proposal.step)}.`
    : !needsReview(episode) ? ""
    : state.is_estimating ? "Computing proposals…" : "Proposals appear once a failing and a safe episode are labelled.";
  $("frames").ariaBusy = displayed.index !== index;
  if (displayed.index < 0) return;
  const shown = state.episodes[displayed.index], label = getFrameLabel(shown, displayed.step);
  for (const image of $("frames").children) image.className = label;
  $("position").textContent = `Step ${displayed.step} of ${shown.frame_count - 1}: ${label}`;
}

/** Request a frame, and return whether it has loaded. The picture and the counter change together. */
async function showFrame(i, t) {
  $("list").children[index].ariaCurrent = false;
  if (clamp(i, state.episodes.length) !== index) $("notice").textContent = "";
  index = clamp(i, state.episodes.length);
  step = clamp(t, state.episodes[index].frame_count);
  $("list").children[index].ariaCurrent = true;
  $("list").children[index].scrollIntoView({ block: "nearest" });
  renderEpisode();
  const requested = { index, step, sequence: ++sequence }, loading = loadImages(state.cameras, index, step);
  prefetchImages(state.cameras, index, step, state.episodes[index].frame_count);
  try {
    const images = await loading;
    if (requested.sequence > displayed.sequence) {
      displayed = requested;
      $("frames").replaceChildren(...images);
      setError("frame", null);
      renderEpisode();
    }
    return true;
  } catch {
    if (requested.sequence !== sequence) return false;
    if (displayed.index === index) step = displayed.step;  // F must not label a frame that was never displayed
    setError("frame", `Step ${requested.step} of episode ${requested.index} was not loaded.`);
    renderEpisode();
    sendRequest("episodes");  // its error names the cause
    return false;
  }
}

/** Queue a request, and display the state that the server returns. A label is displayed only after it is written. */
function sendRequest(path, errorKey = "request", errorPrefix = "") {
  return requestQueue = requestQueue.then(async () => {
    const options = { method: path === "episodes" ? "GET" : "POST", signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) };
    const response = await fetch(path, options).catch(() => { throw new Error(NO_CONNECTION); });
    if (!response.ok) throw new Error(await response.text());
    state = await response.json();
    setError(errorKey, null);
    setError("request", null);
    if ("notice" in state) $("notice").textContent = state.notice;
    renderList();
    renderEpisode();
    if (errors.has("frame") && path !== "episodes") showFrame(index, step);
    clearTimeout(pollTimer);
    if (state.is_estimating) pollTimer = setTimeout(sendRequest, POLL_INTERVAL_MS, "episodes");
  }).catch(error => setError(errorKey, errorPrefix + error.message));
}

const saveLabel = value => sendRequest(`label/${index}/${value}`, index, `The label of episode ${index} was not saved: `);

/** Return the episode to review whose proposal is least certain, or the next one without proposals. N skips visited ones. */
function findNextEpisode(firstIndex) {
  const order = state.episodes.map((_, i) => (firstIndex + i) % state.episodes.length).filter(i => needsReview(state.episodes[i]));
  if (order.every(i => visited.has(i))) visited.clear();
  const getUncertainty = i => state.episodes[i].proposal?.uncertainty ?? 1;
  return order.filter(i => !visited.has(i)).sort((a, b) => getUncertainty(b) - getUncertainty(a))[0];
}

function showNextEpisode() {
  visited.add(index);
  const next = findNextEpisode(index + 1);
  if (next === undefined) $("notice").textContent = "No episode is left to review.";
  else showFrame(next, getOnset(state.episodes[next]) ?? 0);
}

function pausePlayback() {
  if (playback && displayed.index === index) step = displayed.step;
  playback = null;
  $("play").firstChild.textContent = "Play";
}

/** Advance at the control rate, or as fast as the frames arrive if that is slower. */
async function startPlayback() {
  const token = playback = {}, lastStep = state.episodes[index].frame_count - 1;
  $("play").firstChild.textContent = "Pause";
  for (let t = step === lastStep ? 0 : step; t <= lastStep; t++) {
    const interval = new Promise(resolve => setTimeout(resolve, 1000 / (state.rate ?? DEFAULT_RATE_HZ)));
    await loadImages(state.cameras, index, t).catch(() => {});
    if (playback !== token || !await showFrame(index, t)) break;
    await interval;
    if (playback !== token) break;
  }
  if (playback === token) pausePlayback();
}

const keyHandlers = {
  arrowleft: shiftKey => showFrame(index, step - (shiftKey ? 10 : 1)),
  arrowright: shiftKey => showFrame(index, step + (shiftKey ? 10 : 1)),
  home: () => showFrame(index, 0),
  end: () => showFrame(index, Infinity),
  arrowup: () => showFrame(index - 1, 0),
  arrowdown: () => showFrame(index + 1, 0),
  j: () => showFrame(index, getOnset(state.episodes[index]) ?? step),
  n: showNextEpisode,
  f: () => saveLabel(step),
  s: () => saveLabel("safe"),
  u: () => saveLabel("clear"),
  a: () => state.episodes[index].proposal && saveLabel(state.episodes[index].proposal.step ?? "safe"),
  " ": (_, wasPlaying) => wasPlaying || startPlayback(),
};

function handleKey(key, shiftKey) {
  const wasPlaying = playback;
  pausePlayback();
  keyHandlers[key](shiftKey, wasPlaying);
}

await sendRequest("episodes");
if (state) {
  document.onkeydown = event => {
    const key = event.key.toLowerCase(), activatesButton = key === " " && event.target.matches("button");
    if (!Object.hasOwn(keyHandlers, key) || activatesButton || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    if (!(event.repeat && "fsua".includes(key))) handleKey(key, event.shiftKey);
  };
  document.onmousedown = event => { if (event.target.closest("button")) event.preventDefault(); };  // Space still plays
  for (const button of document.querySelectorAll("[data-key]")) button.onclick = event => handleKey(button.dataset.key, event.shiftKey);
  $("mark").onclick = () => handleKey("j");
  $("accept-all").onclick = () => sendRequest("accept", "accept", "The proposals were not saved: ");
  $("slider").oninput = () => { pausePlayback(); showFrame(index, Number($("slider").value)); };
  window.onfocus = window.ononline = () => sendRequest("episodes");
  showFrame(findNextEpisode(0) ?? 0, 0);
}
