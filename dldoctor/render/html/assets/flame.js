// Add zooming and tooltips to the flame graph. It is plain HTML, so that it can be searched, selected and printed.

function initFlameGraph(container) {
  let zoomedButton = null;

  function toggleZoom(button) {
    zoomedButton = zoomedButton === button ? null : button;
    container.querySelectorAll(".zoomed").forEach((node) => node.classList.remove("zoomed"));
    let node = zoomedButton?.parentElement;
    while (node) {
      node.classList.add("zoomed");
      node = node.parentElement.closest(".flame-node");
    }
  }

  function updateTooltip(target, x, y) {
    if (target.matches("button")) showTooltip(x, y, [target.dataset.cost, target.textContent]);
    else hideTooltip();
  }

  container.addEventListener("click", ({ target }) => {
    if (target.matches("button")) toggleZoom(target);
  });
  container.addEventListener("mousemove", ({ target, clientX, clientY }) => updateTooltip(target, clientX, clientY));
  container.addEventListener("focusin", ({ target }) => {
    const { left, top } = target.getBoundingClientRect();
    if (target.matches(":focus-visible")) updateTooltip(target, left, top + 6);
  });
  container.addEventListener("mouseleave", hideTooltip);
  container.addEventListener("focusout", hideTooltip);
}
