// The timeline's interaction: hit testing, tooltips, panning, zooming and bookmarks.

const MIN_TIMELINE_VIEW_S = 1e-5;
const MIN_TRACK_LABEL_SPACING_PX = 14;
// The GPU idle time is shown if it is below this share of the host's wait, minus the tolerance.
const GPU_IDLE_SHARE_THRESHOLD = 0.98;
const GPU_IDLE_TOLERANCE_S = 1e-5;
// `shift` is in view widths, and `scale` multiplies the view's duration.
const NAVIGATION_BUTTONS = [
  { text: "\u2190", title: "Earlier", shift: -0.5, scale: 1 },
  { text: "\u2192", title: "Later", shift: 0.5, scale: 1 },
  { text: "\u2212", title: "Zoom out", shift: 0, scale: 2 },
  { text: "+", title: "Zoom in", shift: 0, scale: 0.5 },
];

function createButton(text, title, onclick) {
  return createElement("button", { type: "button", onclick, title, ariaLabel: title }, text);
}

// Plot `timeline`, a serialized TimelineChart, one segment at a time.
function initTimeline(figure, timeline) {
  const { worker_ids: workerIds, segments, bookmarks } = timeline;
  const layout = computeTimelineLayout(workerIds);
  let segment = segments[0];
  let hovered = {};

  const getTrackName = (workerId) => (timeline.in_process ? "dataset" : `worker ${workerId}`);

  // Return the { step, batchIndex } under the cursor, or {}. `batchIndex` is -1 for a step without a linked batch.
  function findItemAtCursor(plot) {
    const { left, top } = plot.cursor;
    const time = plot.posToVal(left, "x");
    if (top < layout.workerTracksHeight) {
      const trackWorkerId = workerIds[Math.floor(top / layout.trackHeight)];
      const containsTime = (index) => segment.batch_start_time[index] <= time && time <= segment.batch_end_time[index];
      const batchIndex = segment.batch_worker_id.findIndex(
        (workerId, index) => workerId === trackWorkerId && containsTime(index),
      );
      return batchIndex < 0 ? {} : { step: segment.batch_step[batchIndex], batchIndex };
    }
    const stepIndex = bisectLeft(segment.end_time, time);
    const step = segment.first_step + stepIndex;
    return segment.request_time[stepIndex] <= time ? { step, batchIndex: segment.batch_step.indexOf(step) } : {};
  }

  function setHovered(item) {
    if (item.step === hovered.step && item.batchIndex === hovered.batchIndex) return;
    hovered = item;
    plot.redraw(false);
  }

  function describeStep(step) {
    if (!step) return ["A batch with no known training step"];
    const title = `Step ${formatInteger(step)}`;
    const index = step - segment.first_step;
    if (!(index in segment.request_time)) return [title];

    const hostWaitSeconds = segment.delivery_time[index] - segment.request_time[index];
    const computeSeconds = segment.end_time[index] - segment.delivery_time[index];
    let waitText = formatDuration(hostWaitSeconds);
    if (segment.wait_s[index] < GPU_IDLE_SHARE_THRESHOLD * hostWaitSeconds - GPU_IDLE_TOLERANCE_S) {
      waitText += ` (GPU idle ${formatDuration(segment.wait_s[index])})`;
    }
    return [`${title}, epoch ${segment.epoch[index]}`, `wait ${waitText}, compute ${formatDuration(computeSeconds)}`];
  }

  function describeBatch(batchIndex) {
    const endTime = segment.batch_end_time[batchIndex];
    const producer = timeline.in_process ? "the loop" : getTrackName(segment.batch_worker_id[batchIndex]);
    const samples = formatCount(segment.batch_sample_count[batchIndex], "sample");
    const duration = formatDuration(endTime - segment.batch_start_time[batchIndex]);
    const collateDuration = formatDuration(segment.batch_collate_s[batchIndex]);
    const lines = [`${producer} built ${samples} in ${duration} (collate ${collateDuration})`];
    const requestTime = segment.request_time[segment.batch_step[batchIndex] - segment.first_step];
    if (requestTime > endTime) lines.push(`ready ${formatDuration(requestTime - endTime)} before it was requested`);
    return lines;
  }

  function getTooltipLines(plot) {
    setHovered(findItemAtCursor(plot));
    if (hovered.step === undefined) return null;
    const lines = describeStep(hovered.step);
    if (hovered.batchIndex >= 0) lines.push(...describeBatch(hovered.batchIndex));
    return lines;
  }

  function getSegmentTimeRange() {
    const startTime = segment.request_time[0];
    return [startTime, Math.max(segment.end_time.at(-1), startTime + 1e-6)];
  }

  // uPlot provides only the axes and the cursor, so its data is two invisible points at the segment's ends.
  const getPlaceholderData = () => [getSegmentTimeRange(), [0, 0]];

  // Show `duration` seconds around `centerTime`, clamped to the current segment.
  function setView(centerTime, duration) {
    const [minTime, maxTime] = getSegmentTimeRange();
    const halfDuration = clamp(duration, MIN_TIMELINE_VIEW_S, maxTime - minTime) / 2;
    const center = clamp(centerTime, minTime + halfDuration, maxTime - halfDuration);
    plot.setScale("x", { min: center - halfDuration, max: center + halfDuration });
  }

  function panAndZoom(shift, scale) {
    const { min, max } = plot.scales.x;
    setView((min + max) / 2 + shift * (max - min), (max - min) * scale);
  }

  function goToBookmark(bookmark) {
    segment = segments.findLast((candidate) => candidate.first_step <= bookmark.step);
    hovered = {};
    const stepCount = segment.request_time.length;
    const visibleCount = Math.min(timeline.viewport_step_count, stepCount);
    const bookmarkIndex = bookmark.step - segment.first_step;
    const firstIndex = clamp(bookmarkIndex - Math.floor(visibleCount / 2), 0, stepCount - visibleCount);
    const startTime = segment.request_time[firstIndex];
    const endTime = segment.end_time[firstIndex + visibleCount - 1];
    plot.setData(getPlaceholderData(), false);
    setView((startTime + endTime) / 2, endTime - startTime);
    bookmarkButtons.forEach((button, index) => button.setAttribute("aria-pressed", bookmarks[index] === bookmark));
  }

  function createTrackAxis() {
    const labelStride = Math.ceil(MIN_TRACK_LABEL_SPACING_PX / layout.trackHeight);
    const labelledIds = workerIds.filter((_, index) => index % labelStride === 0);
    const trackCenters = labelledIds.map((workerId) => layout.trackTops.get(workerId) + layout.trackHeight / 2);
    return createAxis({
      size: 68,
      grid: { show: false },
      splits: () => [...trackCenters, layout.loopTop + LOOP_TRACK_HEIGHT_PX / 2 - 2],
      values: () => [...labelledIds.map(getTrackName), "training"],
    });
  }

  const resetZoom = () => panAndZoom(0, Infinity);
  const options = {
    height: layout.height + 36,
    getTooltipLines,
    scales: { x: { time: false }, y: { dir: -1, range: [0, layout.height] } },
    axes: [createTimeAxis(), createTrackAxis()],
    series: [{}, { paths: () => null, points: { show: false } }],
    cursor: { x: false, drag: { dist: 6 }, bind: { dblclick: () => resetZoom } },
    hooks: { draw: [(plot) => drawTimelineSegment(plot, layout, segment, hovered)] },
  };
  const plot = createPlot(figure, options, getPlaceholderData());
  plot.over.addEventListener("mouseleave", () => setHovered({}));

  const bookmarkButtons = bookmarks.map((bookmark) =>
    createButton(bookmark.name, bookmark.name, () => goToBookmark(bookmark)),
  );
  const navigationButtons = NAVIGATION_BUTTONS.map(({ text, title, shift, scale }) =>
    createButton(text, title, () => panAndZoom(shift, scale)),
  );
  const navigationGroup = createElement("span", {}, ...navigationButtons);
  figure.append(createElement("div", { className: "toolbar" }, ...bookmarkButtons, navigationGroup));
  goToBookmark(bookmarks[0]);
}
