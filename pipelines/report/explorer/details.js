// The explanation and the tables of one step.

/** Return why the avoid constraint rejected the action of `step`. */
function explainRejection(timeline, step) {
  const isSteered = Number.isFinite(timeline.steered_value[step]), threshold = timeline.threshold[step];
  const q = (isSteered ? timeline.steered_value : timeline.proposed_value)[step], value = timeline.value[step];
  if (!Number.isFinite(q)) return "The policy's action violated the constraint.";
  const prediction = `${isSteered ? "Look-ahead replaced the policy's action. Its action" : "The policy's action"} leads to a predicted value of ${formatValue(q)}`;
  if (q < threshold) return `${prediction}, which is below the threshold ${formatValue(threshold)}.`;
  if (q < value) return `${prediction}. That is above the threshold ${formatValue(threshold)}, but the drop from ${formatValue(value)} is more than the barrier allows for this action.`;
  return `${prediction}. That is above the threshold ${formatValue(threshold)}, but the action is too abrupt or leads away from the training data.`;
}

function explainStep(timeline, step, filterName) {
  const formatColumn = name => formatValue(timeline[name][step]);
  const result = Number.isFinite(timeline.action_value[step]) ? ` The filter's action leads to ${formatColumn("action_value")}.` : "";
  switch (timeline.stepReasons[step]) {
    case "avoid": return explainRejection(timeline, step) + result;
    case "fallback": return `${explainRejection(timeline, step)} No candidate satisfied the constraint, so the filter selected the safest.${result}`;
    case "nominal": return `The policy's action is not yet unsafe, but the value if the policy continues is ${formatColumn("nominal_value")}. The filter steers towards states from which the policy stays safe.`;
    case "lookahead": return "Look-ahead predicted that the policy's first chunk is unsafe, and selected another chunk. Its action satisfies the step-wise constraint.";
    case "action_limits": return "The policy's action is outside the bounds or the rate limit, and was clipped. The clipped action satisfies the constraint.";
    case "stop": return `The margin ${formatColumn("margin")} is below the baseline's threshold ${formatColumn("threshold")}, so the robot holds position.`;
    case "fault": return `The cause is “${timeline.causes[step]}”. The filter ignores the policy's action, and holds position unless that is unsafe.`;
    case "unrecorded": return "The action was changed. The version that recorded this episode did not store the reason.";
    default: return filterName === "none" ? "The policy runs unfiltered." : "The policy's action passed unchanged.";
  }
}

const createRow = (label, cells, attributes = {}, cellTag = "td") =>
  createElement("tr", attributes, createElement("th", {}, label), ...cells.map(cell => createElement(cellTag, {}, cell)));

function showActionTable(timeline, step) {
  const rows = timeline.proposed.map((column, index) => {
    const pair = [column[step], timeline.selected[index][step]], isChanged = timeline.stepReasons[step] && pair[0] !== pair[1];
    return createRow(getActionName(index), pair.map(formatAction), isChanged ? { class: "changed" } : {});
  });
  const values = [timeline[timeline.stepReasons[step] ? "proposed_value" : "action_value"][step], timeline.action_value[step]];
  getElement("actions").replaceChildren(
    createElement("thead", {}, createRow("", getActionLabels(timeline), {}, "th")),
    createElement("tbody", {}, ...rows),
    createElement("tfoot", {}, createRow("Predicted value Q", values.map(formatValue))),
  );
}

function showStateTable(timeline, step) {
  const labels = { margin: "Margin ℓ", value: "Value V", nominal_value: "Nominal value", threshold: "Threshold ε", drift: "Drift level" };
  const names = Object.keys(labels).filter(name => timeline[name].some(name === "drift" ? Boolean : Number.isFinite));
  getElement("state").replaceChildren(createElement("tbody", {}, ...names.map(name => createRow(labels[name], [formatValue(timeline[name][step])]))));
}

function showDetails(timeline, step, filterName) {
  step = Math.min(step, timeline.stepCount);
  const reason = REASONS[timeline.stepReasons[step]], [heading, text] = getElement("explanation").children;
  getElement("explanation").style.borderColor = reason?.color ?? "#c3c9d1";
  if (step === timeline.stepCount) {
    heading.textContent = `Step ${step}: end of the episode`;
    text.textContent = `The outcome is “${timeline.outcome}”, after ${formatCount(timeline.overrideCount, "override")}.`;
  } else {
    heading.textContent = `Step ${step}: ${reason?.label.toLowerCase() ?? "no override"}`;
    text.textContent = explainStep(timeline, step, filterName) + (reason && timeline.isShadow ? " The robot executed the policy's action regardless." : "");
  }
  showActionTable(timeline, step);
  showStateTable(timeline, step);
}
