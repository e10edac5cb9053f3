// The CPU, memory and worker scaling charts. Series differ in dash pattern as well as in colour.

const POINT_MARKER_THRESHOLD = 12; // A series with fewer measured values gets a marker on each.
const MIN_POINT_LABEL_SPACING_PX = 56;
const LABEL_OFFSET_ABOVE_PX = -9;
const LABEL_OFFSET_BELOW_PX = 13;

// Draw a horizontal line at `value` on the y scale, with `text` at its right end.
function drawReferenceLine(plot, value, text, labelOffset = LABEL_OFFSET_ABOVE_PX) {
  drawInPlotArea(plot, (ctx, width) => {
    const y = plot.valToPos(value, "y");
    drawDashedLine(ctx, 0, y, width, y);
    drawLabel(ctx, text, width - 2, y + labelOffset, "right");
  });
}

function createLineLegendItem({ name, colorName, dash }) {
  const lineStyle = dash.length ? "dashed" : "solid";
  const swatch = createElement("i", { className: "stroke", style: `border-top:2px ${lineStyle} var(--${colorName})` });
  return createElement("span", { className: "legend-item" }, swatch, name);
}

function createLineSeries({ values, colorName, dash }) {
  const getColor = () => getCssVariable(colorName);
  const measuredCount = values.filter((value) => value !== null).length;
  return {
    stroke: getColor,
    width: 2,
    dash: dash.map((length) => length * uPlot.pxRatio),
    spanGaps: true,
    points: { show: measuredCount < POINT_MARKER_THRESHOLD, size: 7, fill: getColor },
  };
}

// Plot one resource of the training process and the workers. `limit` is an optional { value, text } reference line.
function initUsageChart(figure, { times, trainerValues, workerValues, formatValue, limit }) {
  const lines = [
    { name: "training process", values: trainerValues, colorName: "compute", dash: [] },
    { name: "workers", values: workerValues, colorName: "wait", dash: [6, 3] },
  ].filter((line) => line.values);

  function getTooltipLines(plot) {
    const index = plot.cursor.idx;
    const values = lines.map((line) => `${line.name} ${formatValue(line.values[index])}`);
    return [`At ${formatDuration(times[index])}`, ...values];
  }

  figure.append(createElement("p", { className: "legend" }, ...lines.map(createLineLegendItem)));
  const options = {
    height: 190,
    getTooltipLines,
    scales: { x: { time: false }, y: createZeroBasedScale(limit ? limit.value * 1.06 : 0) },
    axes: [createTimeAxis(), createYAxis(formatValue)],
    series: [{}, ...lines.map(createLineSeries)],
    hooks: { draw: limit ? [(plot) => drawReferenceLine(plot, limit.value, limit.text)] : [] },
  };
  createPlot(figure, options, [times, ...lines.map((line) => line.values)]);
}

// Plot the core counts of `usage`, a serialized UsageSeries.
function initCoresChart(figure, usage) {
  initUsageChart(figure, {
    times: usage.end_time,
    trainerValues: usage.trainer_cores,
    workerValues: usage.workers_cores,
    formatValue: (cores) => (cores == null ? "not measured" : formatThreeDigits(cores)),
    limit: { value: usage.usable_cores, text: `${formatThreeDigits(usage.usable_cores)} usable` },
  });
}

// Plot the memory of `usage`, a serialized UsageSeries.
function initMemoryChart(figure, usage) {
  initUsageChart(figure, {
    times: usage.end_time,
    trainerValues: usage.trainer_memory,
    workerValues: usage.workers_memory,
    formatValue: formatBytes,
  });
}

// Plot `scaling`, a serialized WorkerScalingChart. The x values are indices, so the points are evenly spaced.
function initScalingChart(figure, scaling) {
  const { worker_counts: workerCounts, step_s: stepSeconds, compute_s: computeSeconds } = scaling;
  const currentIndex = workerCounts.indexOf(scaling.current_worker_count);

  function drawAnnotations(plot) {
    const labelFitsBelow = computeSeconds > plot.scales.y.max / 8;
    const labelOffset = labelFitsBelow ? LABEL_OFFSET_BELOW_PX : LABEL_OFFSET_ABOVE_PX;
    drawReferenceLine(plot, computeSeconds, "compute alone", labelOffset);
    drawInPlotArea(plot, (ctx, width) => {
      const allLabelsFit = width / workerCounts.length > MIN_POINT_LABEL_SPACING_PX;
      stepSeconds.forEach((seconds, index) => {
        const x = plot.valToPos(index, "x");
        const y = plot.valToPos(seconds, "y");
        if (index === currentIndex) {
          ctx.strokeStyle = getCssVariable("text");
          ctx.lineWidth = 2;
          ctx.beginPath();
          ctx.arc(x, y, 8, 0, 2 * Math.PI);
          ctx.stroke();
          drawLabel(ctx, `now: ${formatDuration(seconds)}`, clamp(x, 40, width - 40), y - 19, "center");
        } else if (allLabelsFit) {
          drawLabel(ctx, formatDuration(seconds), x, y - 15, "center");
        }
      });
    });
  }

  function getTooltipLines(plot) {
    const index = plot.cursor.idx;
    const lines = [formatCount(workerCounts[index], "worker"), `step ${formatDuration(stepSeconds[index])}`];
    if (index !== currentIndex) {
      const speedup = stepSeconds[currentIndex] / stepSeconds[index];
      lines.push(`${speedup.toFixed(2)}x the current throughput`);
    }
    return lines;
  }

  const getColor = () => getCssVariable("compute");
  const xAxis = createXAxis({
    splits: () => [...workerCounts.keys()],
    values: () => workerCounts,
    label: "num_workers",
    labelFont: getChartFont(),
    labelSize: 18,
  });
  const options = {
    height: 250,
    getTooltipLines,
    scales: {
      x: { time: false, range: [-0.5, workerCounts.length - 0.5] },
      y: createZeroBasedScale(Math.max(...stepSeconds, computeSeconds) * 1.08),
    },
    axes: [xAxis, createYAxis(formatDuration)],
    series: [{}, { stroke: getColor, width: 2, points: { show: true, size: 8, fill: getColor } }],
    cursor: { drag: { x: false } },
    hooks: { draw: [drawAnnotations] },
  };
  createPlot(figure, options, [[...workerCounts.keys()], stepSeconds]);
}
