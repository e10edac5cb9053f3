// uPlot helpers that all charts share: axes, canvas drawing and plot creation.

const MIN_PLOT_WIDTH_PX = 200;

// Return 1, 2 and 5 times each power of ten in `exponents`.
const getRoundIncrements = (exponents) =>
  exponents.flatMap((exponent) => [1, 2, 5].map((mantissa) => mantissa * 10 ** exponent));

const INTEGER_INCREMENTS = getRoundIncrements([0, 1, 2, 3, 4, 5, 6, 7, 8, 9]);
const TIME_INCREMENTS_S = [
  ...getRoundIncrements([-6, -5, -4, -3, -2, -1, 0]),
  ...[10, 20, 30],
  ...[1, 2, 5, 10, 30].map((minutes) => minutes * 60),
  ...[1, 2, 6, 12, 24, 48, 168, 720].map((hours) => hours * 3600),
];
const TIME_AXIS_UNITS = [
  { name: "h", scale: 3600, threshold: 3600 },
  { name: "min", scale: 60, threshold: 60 },
  { name: "s", scale: 1, threshold: 0 },
];

function createAxis(options) {
  return {
    font: getChartFont(),
    stroke: () => getCssVariable("muted"),
    grid: { stroke: () => getCssVariable("line"), width: 1 },
    ticks: { show: false },
    gap: 6,
    ...options,
  };
}

function createXAxis(options) {
  return createAxis({ size: 28, space: 90, grid: { show: false }, ...options });
}

function createYAxis(formatValue) {
  return createAxis({ size: 58, space: 28, values: (_plot, splits) => splits.map(formatValue) });
}

// Create an x axis for the time since the start of training. Its labels gain decimals as the view is zoomed in.
function createTimeAxis() {
  return createXAxis({
    incrs: TIME_INCREMENTS_S,
    values(_plot, splits, _axisIndex, _space, increment) {
      const unit = TIME_AXIS_UNITS.find(({ threshold }) => increment >= threshold);
      return splits.map((seconds) => {
        const value = (seconds / unit.scale).toLocaleString("en", { maximumFractionDigits: 6 });
        return `${value} ${unit.name}`;
      });
    },
  });
}

// Create a scale from 0 to `headroom` times the larger of the data's maximum and `minUpperBound`.
function createZeroBasedScale(minUpperBound = 0, headroom = 1.12) {
  return { range: (_plot, _min, max) => [0, Math.max(max ?? 0, minUpperBound) * headroom || 1] };
}

// Create the hatched fill that marks wait time.
function createWaitPattern(plot) {
  const size = Math.round(8 * uPlot.pxRatio);
  const tile = createElement("canvas", { width: size, height: size }).getContext("2d");
  tile.fillStyle = getCssVariable("wait");
  tile.fillRect(0, 0, size, size);
  tile.strokeStyle = getCssVariable("pattern");
  tile.lineWidth = 1.5 * uPlot.pxRatio;
  for (const offset of [-size, 0, size]) {
    tile.moveTo(offset - 1, size + 1);
    tile.lineTo(offset + size + 1, -1);
  }
  tile.stroke();
  return plot.ctx.createPattern(tile.canvas, "repeat");
}

// Call `draw(ctx, width, height)` with the canvas clipped to the plot area, in CSS pixels from its top left corner.
function drawInPlotArea(plot, draw) {
  const { ctx, bbox } = plot;
  const width = bbox.width / uPlot.pxRatio;
  const height = bbox.height / uPlot.pxRatio;
  ctx.save();
  ctx.translate(bbox.left, bbox.top);
  ctx.scale(uPlot.pxRatio, uPlot.pxRatio);
  ctx.beginPath();
  ctx.rect(0, 0, width, height);
  ctx.clip();
  ctx.setLineDash([]);
  Object.assign(ctx, { font: getChartFont(), textAlign: "left", textBaseline: "middle", lineWidth: 1 });
  draw(ctx, width, height);
  ctx.restore();
}

function drawDashedLine(ctx, x0, y0, x1, y1) {
  ctx.save();
  Object.assign(ctx, { strokeStyle: getCssVariable("text"), lineWidth: 1, globalAlpha: 0.65 });
  ctx.setLineDash([4, 3]);
  ctx.beginPath();
  ctx.moveTo(x0, y0);
  ctx.lineTo(x1, y1);
  ctx.stroke();
  ctx.restore();
}

// Draw `text` with an outline in the background colour, so that it is legible over any series.
function drawLabel(ctx, text, x, y, textAlign = "left") {
  ctx.save();
  Object.assign(ctx, {
    strokeStyle: getCssVariable("card"),
    fillStyle: getCssVariable("text"),
    lineWidth: 4,
    lineJoin: "round",
    textAlign,
  });
  ctx.strokeText(text, x, y);
  ctx.fillText(text, x, y);
  ctx.restore();
}

// Create a uPlot that tracks the width of `container` and the colour scheme.
// `getTooltipLines(plot)` returns the tooltip for the cursor position, or null for none.
function createPlot(container, { getTooltipLines, hooks = {}, cursor = {}, ...options }, data) {
  function updateTooltip(plot) {
    const { left, top } = plot.cursor;
    const isHovered = left >= 0 && plot.over.matches(":hover");
    const lines = isHovered ? getTooltipLines(plot) : null;
    const bounds = plot.over.getBoundingClientRect();
    if (lines) showTooltip(bounds.left + left, bounds.top + top, lines);
    else hideTooltip();
  }

  const getWidth = () => Math.max(container.clientWidth, MIN_PLOT_WIDTH_PX);
  const plot = new uPlot(
    {
      width: getWidth(),
      legend: { show: false },
      padding: [8, 30, 0, 0],
      cursor: { y: false, points: { show: false }, ...cursor },
      hooks: { ...hooks, setCursor: [updateTooltip] },
      ...options,
    },
    data,
    container,
  );
  const resizeObserver = new ResizeObserver(() => {
    if (getWidth() !== plot.width) plot.setSize({ width: getWidth(), height: plot.height });
  });
  resizeObserver.observe(container);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plot.redraw(false, true));
  return plot;
}
