// The chart of wait time stacked on compute time. Zooming in switches to a level with a finer resolution.

const MIN_BIN_WIDTH_PX = 3;
const MIN_EPOCH_LINE_SPACING_PX = 64;
const MAX_WAIT_RATIO_THRESHOLD = 1.001; // A bin's maximum wait is shown if it exceeds the mean by this factor.
const AVERAGED_BIN_SIZE_THRESHOLD = 1.5;

// Mark each epoch boundary of `series`. Dense boundaries get short ticks, and overlapping labels are skipped.
function drawEpochMarkers(plot, series) {
  drawInPlotArea(plot, (ctx, width, height) => {
    const positions = series.epoch_boundaries.map((step) => plot.valToPos(step, "x"));
    const isVisible = (x) => x >= 0 && x <= width;
    const isDense = positions.filter(isVisible).length > width / MIN_EPOCH_LINE_SPACING_PX;
    let minLabelX = 0;
    positions.forEach((x, index) => {
      if (!isVisible(x)) return;
      drawDashedLine(ctx, x, 0, x, isDense ? 5 : height);
      const text = `epoch ${series.epoch_numbers[index] ?? ""}`;
      const labelRight = x + ctx.measureText(text).width + 6;
      if (x < minLabelX || labelRight > width) return;
      if (isDense) drawLabel(ctx, text, x, 13);
      else drawLabel(ctx, text, x + 4, 7);
      minLabelX = labelRight + 24;
    });
  });
}

// Plot `series`, a serialized StepTimeSeries. A second plot shows the maximum wait while the means hide it.
function initStepTimeChart(figure, series) {
  const { levels, unit } = series;
  const minStep = series.warm_up_steps;
  const maxStep = levels[0].last_step.at(-1);
  const maxWaitLabel = series.is_averaged ? "longest mean wait" : "longest wait";
  const caption = createElement("p", { className: "caption" });
  const maxWaitPanel = createElement("div", {}, caption);
  const linkedPlots = [];
  let level = levels.at(-1);

  // Return the finest level whose bins between steps `min` and `max` fit in the figure.
  function selectLevel(min, max) {
    function fitsInFigure(candidate) {
      const binCount = bisectLeft(candidate.last_step, max) - bisectLeft(candidate.last_step, min);
      return binCount * MIN_BIN_WIDTH_PX <= figure.clientWidth;
    }
    return levels.find(fitsInFigure) ?? levels.at(-1);
  }

  // A stepped path needs one value per bin edge, so the last value is repeated.
  const getBinEdges = () => [minStep, ...level.last_step];
  const repeatLast = (values) => [...values, values.at(-1)];
  const getMaxWaitData = () => [getBinEdges(), repeatLast(level.max_wait_s)];
  const hasHiddenPeak = (bin) => level.max_wait_s[bin] > level.wait_s[bin] * MAX_WAIT_RATIO_THRESHOLD;

  function getStackedData() {
    const stepSeconds = level.wait_s.map((waitSeconds, bin) => waitSeconds + level.compute_s[bin]);
    return [getBinEdges(), repeatLast(stepSeconds), repeatLast(level.compute_s)];
  }

  function setStepRange(min, max) {
    level = selectLevel(min, max);
    maxWaitPanel.hidden = !level.wait_s.some((_, bin) => hasHiddenPeak(bin));
    for (const { plot, getData } of linkedPlots) {
      plot.batch(() => {
        plot.setData(getData(), false);
        plot.setScale("x", { min, max });
      });
    }
    const binSize = (maxStep - minStep) / level.last_step.length;
    let text = `The ${maxWaitLabel} within each bar:`;
    if (binSize > AVERAGED_BIN_SIZE_THRESHOLD) {
      text = `Each bar above is the mean of about ${formatCount(binSize, unit)}. ${text}`;
    }
    caption.textContent = text;
  }

  const resetZoom = () => setStepRange(minStep, maxStep);

  function zoomToSelection(plot) {
    const { left, width } = plot.select;
    if (!width) return;
    const min = Math.floor(plot.posToVal(left, "x"));
    const max = Math.ceil(plot.posToVal(left + width, "x"));
    plot.setSelect({ width: 0, height: 0 }, false);
    setStepRange(min, max);
  }

  function formatStepRange(firstStep, lastStep) {
    if (firstStep < lastStep) return `Mean of ${unit}s ${formatInteger(firstStep)} to ${formatInteger(lastStep)}`;
    return `${unit[0].toUpperCase()}${unit.slice(1)} ${formatInteger(lastStep)}`;
  }

  function getTooltipLines(plot) {
    const cursorStep = plot.posToVal(plot.cursor.left, "x");
    const bin = Math.min(bisectLeft(level.last_step, cursorStep), level.last_step.length - 1);
    const firstStep = (level.last_step[bin - 1] ?? minStep) + 1;
    const lines = [
      formatStepRange(firstStep, level.last_step[bin]),
      `wait ${formatDuration(level.wait_s[bin])}, compute ${formatDuration(level.compute_s[bin])}`,
    ];
    if (hasHiddenPeak(bin)) lines.push(`${maxWaitLabel} ${formatDuration(level.max_wait_s[bin])}`);
    return lines;
  }

  function createStepAxis() {
    const formatTick = (step, index) => (index === 0 ? `${unit} ${formatInteger(step)}` : formatInteger(step));
    return createXAxis({
      incrs: INTEGER_INCREMENTS,
      space: 40 + 6 * formatInteger(maxStep).length,
      values: (_plot, splits) => splits.map(formatTick),
    });
  }

  function addPlot(container, { height, headroom, fills, getData, drawHooks = [] }) {
    const paths = uPlot.paths.stepped({ align: 1 });
    const options = {
      height,
      getTooltipLines,
      scales: { x: { time: false }, y: createZeroBasedScale(0, headroom) },
      axes: [createStepAxis(), createYAxis(formatDuration)],
      series: [{}, ...fills.map((fill) => ({ fill, width: 0, paths, points: { show: false } }))],
      cursor: { drag: { setScale: false, dist: 6 }, bind: { dblclick: () => resetZoom } },
      hooks: { draw: drawHooks, setSelect: [zoomToSelection] },
    };
    linkedPlots.push({ plot: createPlot(container, options, getData()), getData });
  }

  addPlot(figure, {
    height: 230,
    headroom: 1.2, // Leaves space for the epoch labels.
    fills: [createWaitPattern, () => getCssVariable("compute")],
    getData: getStackedData,
    drawHooks: [(plot) => drawEpochMarkers(plot, series)],
  });
  if (levels.length > 1) {
    figure.append(maxWaitPanel);
    addPlot(maxWaitPanel, { height: 120, headroom: 1.05, fills: [createWaitPattern], getData: getMaxWaitData });
  }
  resetZoom();
}
