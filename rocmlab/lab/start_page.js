// Draws the HTML that it is given, and sends the value of each button that is pressed in it.
function render({ model, el }) {
  el.dataset.lmSuppressShortcuts = "true"; // else JupyterLab takes Enter and Space from the buttons
  el.onclick = (event) => {
    const button = event.target.closest("button[value]");
    if (!button) return;
    model.send(button.value);
    // A task opens below its card, which may be at the window's edge or far above it.
    if (!button.closest(".rl-pythons")) el.closest(".rl-start-page").querySelector(".rl-tasks").scrollIntoView();
  };
  const draw = () => {
    const focused = el.contains(document.activeElement) && document.activeElement.value;
    el.innerHTML = model.get("html");
    [...el.querySelectorAll("button")].find((button) => button.value === focused)?.focus({ preventScroll: true });
  };
  model.on("change:html", draw);
  draw();
  const placed = new ResizeObserver(() => {
    const page = el.closest(".rl-start-page");
    if (!page || !el.querySelector(".rl-tasks")) return;
    placed.disconnect();
    page.scrollIntoView({ block: "nearest" }); // Run All has scrolled to the last cell
  });
  placed.observe(el);
  return () => placed.disconnect();
}
