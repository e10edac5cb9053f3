// Draw the timeline: one track per worker, one for the training loop, and a link from each batch to its step.

const LOOP_TRACK_HEIGHT_PX = 34;
const MAX_COORDINATE_PX = 1e4; // Bounds the coordinates of links that start or end far outside the view.
const MIN_LINK_SPACING_PX = 8; // With less space per step, only the hovered link is drawn.
const LINK_STYLES = {
  hovered: { colorName: "text", lineWidth: 2, opacity: 1, dotRadius: 2.5 },
  blocking: { colorName: "text", lineWidth: 1.3, opacity: 0.8, dotRadius: 2.5 },
  prefetched: { colorName: "muted", lineWidth: 0.8, opacity: 0.55, dotRadius: 1.5 },
};
const DIMMED_LINK_OPACITY = 0.2;

// Return the vertical geometry of the tracks for `workerIds`, in CSS pixels.
function computeTimelineLayout(workerIds) {
  const trackHeight = clamp(Math.floor(420 / (workerIds.length + 1)), 9, 34);
  const workerTracksHeight = workerIds.length * trackHeight;
  const loopTop = workerIds.length ? workerTracksHeight + 22 : 0;
  return {
    trackHeight,
    trackTops: new Map(workerIds.map((workerId, index) => [workerId, index * trackHeight])),
    batchBarHeight: Math.round(trackHeight * 0.66),
    workerTracksHeight,
    loopTop,
    height: loopTop + LOOP_TRACK_HEIGHT_PX,
  };
}

// Draw the visible part of `segment`, a serialized TimelineSegment, highlighting `hovered` ({ step, batchIndex }).
function drawTimelineSegment(plot, layout, segment, hovered) {
  const { ctx } = plot;
  const { min: minTime, max: maxTime } = plot.scales.x;
  const width = plot.bbox.width / uPlot.pxRatio;
  const startStepIndex = bisectLeft(segment.end_time, minTime);
  const stopStepIndex = bisectLeft(segment.request_time, maxTime);
  const colors = Object.fromEntries(["text", "muted", "compute", "batch"].map((name) => [name, getCssVariable(name)]));

  function timeToX(time) {
    return clamp(((time - minTime) / (maxTime - minTime)) * width, -MAX_COORDINATE_PX, MAX_COORDINATE_PX);
  }

  function getBatchBarTop(batchIndex) {
    const trackTop = layout.trackTops.get(segment.batch_worker_id[batchIndex]);
    return trackTop + (layout.trackHeight - layout.batchBarHeight) / 2;
  }

  function drawBar(startTime, endTime, { top, height, fill, isHovered, minWidth = 1, text, textColor }) {
    const left = Math.max(timeToX(startTime), -2);
    const fullWidth = Math.min(timeToX(endTime), width + 2) - left;
    const barWidth = fullWidth > 4 ? fullWidth - 1 : Math.max(fullWidth, minWidth); // 1 px separates wide bars.
    ctx.fillStyle = fill;
    ctx.fillRect(left, top, barWidth, height);
    if (isHovered) {
      ctx.strokeStyle = colors.text;
      ctx.lineWidth = 2;
      ctx.strokeRect(left, top, barWidth, height);
    }
    if (text && height >= 12 && barWidth > 14 && barWidth > ctx.measureText(text).width + 8) {
      ctx.fillStyle = textColor;
      ctx.textAlign = "center";
      ctx.fillText(text, left + barWidth / 2, top + height / 2 + 1);
    }
  }

  function drawSteps() {
    const waitPattern = createWaitPattern(plot);
    waitPattern.setTransform(new DOMMatrix().scale(1 / uPlot.pxRatio));
    for (let index = startStepIndex; index < stopStepIndex; index++) {
      const step = segment.first_step + index;
      const bar = { top: layout.loopTop, height: LOOP_TRACK_HEIGHT_PX - 4, isHovered: hovered.step === step };
      drawBar(segment.request_time[index], segment.delivery_time[index], { ...bar, fill: waitPattern, minWidth: 0 });
      drawBar(segment.delivery_time[index], segment.end_time[index], {
        ...bar,
        fill: colors.compute,
        text: formatInteger(step),
        textColor: "#fff",
      });
    }
  }

  function drawBatches() {
    segment.batch_step.forEach((step, batchIndex) => {
      const startTime = segment.batch_start_time[batchIndex];
      const endTime = segment.batch_end_time[batchIndex];
      if (endTime < minTime || startTime > maxTime) return;
      drawBar(startTime, endTime, {
        top: getBatchBarTop(batchIndex),
        height: layout.batchBarHeight,
        fill: colors.batch,
        isHovered: hovered.batchIndex === batchIndex,
        text: step ? formatInteger(step) : "",
        textColor: colors.text,
      });
    });
  }

  // Draw a curve from a dot at (`batchX`, `batchY`) to an arrowhead at `stepX` on the training loop's track.
  function drawLink(batchX, batchY, stepX, style) {
    const { loopTop } = layout;
    const middleY = (batchY + loopTop) / 2;
    ctx.strokeStyle = colors[style.colorName];
    ctx.fillStyle = colors[style.colorName];
    ctx.lineWidth = style.lineWidth;
    ctx.globalAlpha = style.opacity;
    ctx.beginPath();
    ctx.moveTo(batchX, batchY);
    ctx.bezierCurveTo(batchX, middleY + 6, stepX, middleY - 6, stepX, loopTop - 4);
    ctx.stroke();
    ctx.beginPath();
    ctx.arc(batchX, batchY, style.dotRadius, 0, 2 * Math.PI);
    ctx.moveTo(stepX, loopTop);
    ctx.lineTo(stepX - 3.5, loopTop - 6);
    ctx.lineTo(stepX + 3.5, loopTop - 6);
    ctx.fill();
  }

  function getLinkStyle(batchIndex, stepIndex) {
    if (hovered.batchIndex === batchIndex) return LINK_STYLES.hovered;
    const isBlocking = segment.batch_end_time[batchIndex] > segment.request_time[stepIndex];
    const style = isBlocking ? LINK_STYLES.blocking : LINK_STYLES.prefetched;
    return hovered.batchIndex >= 0 ? { ...style, opacity: DIMMED_LINK_OPACITY } : style;
  }

  function drawLinks() {
    const isDense = stopStepIndex - startStepIndex > width / MIN_LINK_SPACING_PX;
    segment.batch_step.forEach((step, batchIndex) => {
      if (isDense && hovered.batchIndex !== batchIndex) return;
      const stepIndex = step - segment.first_step;
      const endTime = segment.batch_end_time[batchIndex];
      const deliveryTime = segment.delivery_time[stepIndex];
      if (deliveryTime === undefined || deliveryTime < minTime || endTime > maxTime) return;
      const batchY = getBatchBarTop(batchIndex) + layout.batchBarHeight / 2;
      drawLink(timeToX(endTime) - 1, batchY, timeToX(deliveryTime), getLinkStyle(batchIndex, stepIndex));
    });
  }

  drawInPlotArea(plot, () => {
    drawSteps();
    drawBatches();
    drawLinks();
  });
}
