for (const plot of document.querySelectorAll(".rl-plot")) {
  try {
    const figure = JSON.parse(plot.dataset.figure);
    plot.style.height = `${figure.layout?.height ?? 420}px`;
    Plotly.newPlot(plot, figure.data, figure.layout, { displayModeBar: false, responsive: true });
  } catch {
    plot.textContent = "This plot cannot be drawn.";
  }
}
