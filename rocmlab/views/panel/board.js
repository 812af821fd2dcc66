let loading, Plotly;

async function load(source) {
  const parts = ["const module = {exports: {}};\n", source, "\n;export default module.exports;"];
  const url = URL.createObjectURL(new Blob(parts, { type: "text/javascript" }));
  Plotly = (await import(url)).default;
  URL.revokeObjectURL(url);
}

function render({ model, el }) {
  el.classList.add("rl-board");
  const text = el.appendChild(document.createElement("div"));
  const plots = el.appendChild(document.createElement("div"));
  plots.className = "rl-plots";

  const select = (index) => {
    model.set("selected", Number(index));
    model.save_changes();
  };
  const highlight = () => {
    for (const cell of text.querySelectorAll(".rl-cell")) {
      cell.classList.toggle("rl-selected", Number(cell.dataset.index) === model.get("selected"));
    }
  };
  const pick = (event) => {
    const cell = event.target.closest(".rl-cell");
    if (cell && (event.type === "click" || event.key === "Enter")) select(cell.dataset.index);
  };
  text.addEventListener("click", pick);
  text.addEventListener("keydown", pick);

  const drawPlots = () => {
    if (!Plotly) return;
    const figures = structuredClone(model.get("content").figures ?? []);
    while (plots.children.length > figures.length) {
      Plotly.purge(plots.lastChild);
      plots.lastChild.remove();
    }
    while (plots.children.length < figures.length) plots.appendChild(document.createElement("div"));
    if (!plots.clientWidth) return; // not on the page yet; the observer draws it when it is
    figures.forEach((figure, index) => {
      const plot = plots.children[index];
      const layout = { ...figure.layout, width: plot.clientWidth };
      Plotly.react(plot, figure.data, layout, figure.config);
      plot.removeAllListeners("plotly_click");
      plot.on("plotly_click", (event) => select(event.points[0].customdata));
    });
  };
  let frame, width;
  const soon = () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(drawPlots);
  };
  const draw = () => {
    text.innerHTML = model.get("content").html ?? "";
    highlight();
    soon();
  };
  const dim = () => el.classList.toggle("rl-stale", model.get("stale"));
  const resized = new ResizeObserver(() => {
    if (width !== (width = plots.clientWidth)) soon();
  });
  resized.observe(plots);

  model.on("change:content", draw);
  model.on("change:selected", highlight);
  model.on("change:stale", dim);
  draw();
  dim();
  (loading ??= load(model.get("plotly"))).then(soon);
  return () => resized.disconnect();
}

export default { render };
