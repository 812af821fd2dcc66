// One copy of plotly.js serves the page. It comes from the kernel, so that it draws with the network off.
const shared = (globalThis.rocmlabPlots ??= {});

async function load(source) {
  const parts = ["const module = {exports: {}};\n", source, "\n;export default module.exports;"];
  const url = URL.createObjectURL(new Blob(parts, { type: "text/javascript" }));
  shared.Plotly = (await import(url)).default;
  URL.revokeObjectURL(url);
}

// Changes only what differs, so that scrolling, focus, a selection and a click under way survive a redraw.
function patch(old, next) {
  const wanted = [...next.childNodes];
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
  wanted.forEach((node, at) => {
    const current = old.childNodes[at];
    if (!current) old.append(node);
    else if (current.nodeName !== node.nodeName) current.replaceWith(node);
    else if (!node.attributes) {
      if (current.nodeValue !== node.nodeValue) current.nodeValue = node.nodeValue;
    } else if (!current.isEqualNode(node)) {
      const same = current.firstElementChild?.textContent === node.firstElementChild?.textContent;
      if (node.nodeName === "DETAILS" && same) node.open = current.open;
      for (const { name } of [...current.attributes]) if (!node.hasAttribute(name)) current.removeAttribute(name);
      for (const { name, value } of node.attributes) current.setAttribute(name, value);
      patch(current, node);
    }
  });
}

// Groups the parts into blocks: each piece of HTML alone, and figures that follow each other in one list.
function blocksOf(parts) {
  const blocks = [];
  for (const part of parts) {
    if (typeof part === "string") blocks.push(part);
    else if (Array.isArray(blocks.at(-1))) blocks.at(-1).push(part);
    else blocks.push([part]);
  }
  return blocks;
}

function setChildCount(parent, count) {
  while (parent.children.length < count) parent.appendChild(document.createElement("div"));
  for (const extra of [...parent.children].slice(count)) {
    for (const plot of [extra, ...extra.children]) if (plot.data) shared.Plotly.purge(plot);
    extra.remove();
  }
}

function render({ model, el }) {
  el.classList.add("rl-board");
  let blocks, drawing, frame, width, asked;

  const highlight = (index) => {
    for (const cell of el.querySelectorAll(".rl-cell[data-index]")) {
      cell.classList.toggle("rl-selected", Number(cell.dataset.index) === index);
    }
  };
  const select = (index, drawing) => {
    if (!Number.isInteger(index)) return;
    if (model.get("selected") >= 0) highlight(index);
    model.send({ index, drawing });
  };
  const pick = (event) => {
    const cell = event.target.closest(".rl-cell[data-index]");
    if (cell && (event.type !== "keydown" || event.key === "Enter")) select(Number(cell.dataset.index), drawing);
  };
  el.addEventListener("mousedown", pick); // by the time of a click, a new row may have moved the cell
  el.addEventListener("keydown", pick);

  const drawPlots = () => {
    if (!el.clientWidth || !blocks.some(Array.isArray)) return; // off the page, the observer draws it later
    if (!shared.Plotly) {
      if (shared.loading) shared.loading.then(drawPlotsSoon);
      else if (!asked) model.send({});
      asked = true;
      return;
    }
    const drawn = drawing;
    blocks.forEach((figures, at) => {
      if (!Array.isArray(figures)) return;
      structuredClone(figures).forEach((figure, index) => {
        const plot = el.children[at].children[index];
        shared.Plotly.react(plot, figure.data, { ...figure.layout, width: plot.clientWidth }, figure.config);
        plot.removeAllListeners("plotly_click");
        plot.on("plotly_click", (event) => select(event.points[0].customdata, drawn));
      });
    });
  };
  const drawPlotsSoon = () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(drawPlots);
  };
  const draw = () => {
    blocks = blocksOf(model.get("content").parts ?? []);
    drawing = model.get("content").drawing;
    setChildCount(el, blocks.length);
    blocks.forEach((block, at) => {
      const holder = el.children[at];
      const plots = Array.isArray(block);
      if (plots !== holder.classList.contains("rl-plots")) {
        setChildCount(holder, 0);
        holder.replaceChildren();
      }
      holder.classList.toggle("rl-plots", plots);
      if (plots) {
        setChildCount(holder, block.length);
        block.forEach(({ layout }, index) => {
          const { style } = holder.children[index];
          Object.assign(style, { minHeight: `${layout.height}px`, gridColumn: layout.meta?.wide ? "1 / -1" : "" });
        });
      } else patch(holder, Object.assign(document.createElement("template"), { innerHTML: block }).content);
    });
    highlight(model.get("selected"));
    drawPlotsSoon();
  };
  const resized = new ResizeObserver(() => {
    if (width === el.clientWidth) return;
    width = el.clientWidth;
    drawPlotsSoon();
  });
  resized.observe(el);

  model.on("change:content", draw);
  model.on("change:selected", () => highlight(model.get("selected")));
  model.on("msg:custom", (_, [source]) => (shared.loading ??= load(source)).then(drawPlotsSoon));
  draw();
  return () => {
    resized.disconnect();
    setChildCount(el, 0);
  };
}
