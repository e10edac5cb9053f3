// Initialize each element that has a data-chart attribute from the JSON in its script child.

const CHART_INITIALIZERS = {
  "step-times": initStepTimeChart,
  timeline: initTimeline,
  cores: initCoresChart,
  memory: initMemoryChart,
  scaling: initScalingChart,
  flame: initFlameGraph,
};

document.body.append(tooltip);
addEventListener("scroll", hideTooltip, { passive: true });

// Defer each chart until its width is nonzero. It is zero inside a closed <details> or a hidden iframe.
const visibilityObserver = new ResizeObserver((entries) => {
  for (const { target, contentRect } of entries) {
    if (!contentRect.width) continue;
    visibilityObserver.unobserve(target);
    const dataElement = target.querySelector(":scope > script");
    setTimeout(() => {
      const data = dataElement ? JSON.parse(dataElement.textContent) : null;
      CHART_INITIALIZERS[target.dataset.chart](target, data);
      target.dataset.drawn = "";
    });
  }
});
document.querySelectorAll("[data-chart]").forEach((chart) => visibilityObserver.observe(chart));
