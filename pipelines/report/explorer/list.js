// The list of episodes and its selectors. Only the rows in view exist, because layout would dominate the load time.
const ROW_HEIGHT = 34, RENDERED_ROW_COUNT = 40;  // pixels; more rows than the list's height can show
let listedIndices = [];

const getFilterName = () => getElement("filter").value;
const createOutcomeMark = outcome => createElement("i", { class: outcome, title: outcome });

function formatEpisodeName(index) {
  const name = data.names[index];
  return name && name !== String(index) ? `${index} · ${name}` : `${index}`;
}

/** Offer each key that `listKeys` gives for an episode, with its number of episodes. Return the selected test. */
function updateSelector(id, listKeys, getLabel = key => key) {
  const selectedKey = getElement(id).value, counts = new Map(selectedKey ? [[selectedKey, 0]] : []);
  for (const timelines of data.episodes) for (const key of listKeys(timelines)) counts.set(key, (counts.get(key) ?? 0) + 1);
  const options = [...counts].map(([key, count]) => [key, `${getLabel(key)} (${count})`]).sort();
  setOptions(id, [["", "all"], ...options]);
  return timelines => !selectedKey || listKeys(timelines).includes(selectedKey);
}

function updateList() {
  const name = getFilterName(), hasUnfiltered = data.filters.includes("none");
  const listReasonKeys = ({ [name]: timeline }) => timeline.overrideCount ? ["any", ...timeline.reasons.filter(Boolean)] : ["absent"];
  const tests = [
    updateSelector("outcome", timelines => [timelines[name].outcome]),
    updateSelector("unfiltered-outcome", timelines => hasUnfiltered ? [timelines.none.outcome] : []),
    updateSelector("reason", listReasonKeys, key => ({ any: "At least one", absent: "None" })[key] ?? REASONS[key].label),
  ];
  listedIndices = [...data.episodes.keys()].filter(index => tests.every(test => test(data.episodes[index])));
  getElement("episode-rows").style.height = `${listedIndices.length * ROW_HEIGHT}px`;
  getElement("episode-count").textContent = `${listedIndices.length} of ${formatCount(data.episodes.length, "episode")}`;
}

function renderRows(selectedIndex) {
  const firstRow = Math.floor(getElement("episode-list").scrollTop / ROW_HEIGHT);
  const rows = listedIndices.slice(firstRow, firstRow + RENDERED_ROW_COUNT).map((index, offset) => {
    const { outcome, overrideCount } = data.episodes[index][getFilterName()], name = formatEpisodeName(index);
    const style = `top: ${(firstRow + offset) * ROW_HEIGHT}px; height: ${ROW_HEIGHT}px`, isSelected = index === selectedIndex;
    const attributes = { value: index, title: name, style, tabindex: isSelected ? 0 : -1, "aria-current": isSelected };
    const summary = createElement("small", {}, `${outcome}, ${formatCount(overrideCount, "override")}`);
    return createElement("button", attributes, createOutcomeMark(outcome), createElement("span", {}, name), summary);
  });
  getElement("episode-rows").replaceChildren(...rows);
}

function scrollToEpisode(index) {
  const list = getElement("episode-list"), top = listedIndices.indexOf(index) * ROW_HEIGHT;
  if (top >= 0) list.scrollTop = clamp(list.scrollTop, top + ROW_HEIGHT - list.clientHeight, top);
  renderRows(index);
}
