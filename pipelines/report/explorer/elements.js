// Create elements and format numbers. Strings become text nodes, so a user's text is never parsed as HTML.
const getElement = id => document.getElementById(id);
const clamp = (x, low, high) => Math.max(low, Math.min(x, high));

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const createElement = (tag, attributes = {}, ...children) => populateElement(document.createElement(tag), attributes, children);
const createShape = (tag, attributes, ...children) =>
  populateElement(document.createElementNS(getElement("value-chart").namespaceURI, tag), attributes, children);

/** Replace the options of the `select` with this `id` by `[value, label]` pairs, and keep its value if possible. */
function setOptions(id, options) {
  const select = getElement(id), previousValue = select.value;
  select.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  if (options.some(([value]) => value === previousValue)) select.value = previousValue;
}

const formatNumber = (x, decimals) => Number.isFinite(x) ? x.toFixed(decimals).replace(/^-(?=[0.]*$)/, "").replace("-", "−") : "–";
const formatValue = x => formatNumber(x, 3);
const formatAction = x => formatNumber(x, Math.abs(x) < 1.5 ? 4 : Math.abs(x) < 15 ? 3 : 2);
const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
