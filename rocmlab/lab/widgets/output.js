// JupyterLab's own menu has no Paste for a text field, and the browser's has.
globalThis.rocmlabMenu ??= (event) => event.target.matches?.(".rl-panel :is(input, textarea)") && event.stopPropagation();
addEventListener("contextmenu", globalThis.rocmlabMenu, true);

let reloaded; // each page loads this script anew, once for all its views of the widget

// JupyterLab updates an output only on the page that ran its cell.
function render({ model, el }) {
  if ((reloaded ??= model.get("seen"))) {
    el.classList.add("rl-banner", "rl-plain");
    el.textContent =
      "The page was reloaded. This still works, but new results are not saved with the notebook until you run this cell again.";
  }
  model.set("seen", true);
  model.save_changes();
}
