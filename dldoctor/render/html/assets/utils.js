// Helpers that do not depend on uPlot: theme values, number formatting, DOM creation and the tooltip.

const getCssVariable = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const getChartFont = () => `12px ${getCssVariable("font")}`;
const clamp = (value, min, max) => Math.max(min, Math.min(value, max));
const formatInteger = (value) => Math.round(value).toLocaleString("en");
const formatThreeDigits = (value) => String(Number(value.toPrecision(3)));
const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;

// A value uses the first unit whose threshold it reaches.
const TIME_UNITS = [
  { name: "days", scale: 86400, threshold: 172800 },
  { name: "h", scale: 3600, threshold: 7200 },
  { name: "min", scale: 60, threshold: 120 },
  { name: "s", scale: 1, threshold: 1 },
  { name: "ms", scale: 1e-3, threshold: 1e-4 },
  { name: "us", scale: 1e-6, threshold: 0 },
];
const BYTE_UNITS = [
  { name: "GB", scale: 1e9, threshold: 1e9 },
  { name: "MB", scale: 1e6, threshold: 1e6 },
  { name: "kB", scale: 1e3, threshold: 0 },
];

function formatWithUnit(value, units) {
  if (value == null) return "not measured";
  if (value === 0) return "0";
  const unit = units.find(({ threshold }) => Math.abs(value) >= threshold);
  return `${formatThreeDigits(value / unit.scale)} ${unit.name}`;
}

const formatDuration = (seconds) => formatWithUnit(seconds, TIME_UNITS);
const formatBytes = (byteCount) => formatWithUnit(byteCount, BYTE_UNITS);

function createElement(tagName, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

// Return the index of the first element of `sortedValues` that is at least `value`.
function bisectLeft(sortedValues, value) {
  let low = 0;
  let high = sortedValues.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sortedValues[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

const tooltip = createElement("div", { className: "tooltip", hidden: true });

function hideTooltip() {
  tooltip.hidden = true;
}

// Show `lines` next to the viewport coordinates (`x`, `y`), keeping the tooltip inside the viewport.
function showTooltip(x, y, lines) {
  tooltip.replaceChildren(...lines.map((line) => createElement("p", {}, line)));
  tooltip.hidden = false;
  tooltip.style = "left:0"; // Measure the size at a position where the right edge does not wrap the text.
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const left = clamp(x + 14, 4, document.documentElement.clientWidth - width - 4);
  const fitsBelow = y + height + 24 <= innerHeight;
  const top = fitsBelow ? y + 18 : y - height - 14;
  tooltip.style = `left:${left}px;top:${top}px`;
}
