"""rocmlab's part in JupyterLab's export menu, and in `jupyter nbconvert`."""

from __future__ import annotations

from typing import Any

from markupsafe import Markup
from nbconvert.exporters.exporter import Exporter
from nbformat import NotebookNode
from traitlets import Bool, default

# What `rocmlab lab` sets for JupyterLab's own HTML export. nbconvert's sanitizer shows every style sheet,
# and most other tags, as text.
PLAIN_HTML = {
    "HTMLExporter.preprocessors": f"{__name__}.without_names",
    "HTMLExporter.filters": f"clean_html={__name__}.clean_html",
}
_NO_PLOTS = Markup(
    '<p class="rl-dim">Names, home folders and secrets were removed. For a page with the plots,'
    " export the notebook as Rocmlab_page.</p>"
)


class PageExporter(Exporter):
    """The page that `rocmlab report NOTEBOOK.ipynb` writes."""

    export_from_notebook = "rocmlab page"
    output_mimetype = "text/html"
    redact = Bool(True, help="Remove names, home paths, serials and tokens.").tag(config=True)

    @default("file_extension")
    def _html(self) -> str:
        return ".html"

    def from_notebook_node(self, nb: Any, resources: Any = None, **options: Any) -> Any:
        from rocmlab.share.notebook_page import exported

        # Not through the preprocessors, one of which runs the notebook if it is configured to.
        resources = self._init_resources(resources)  # type: ignore[no-untyped-call]
        return exported(nb, resources["metadata"]["name"], self.redact)[0], resources


def without_names(notebook: NotebookNode, resources: Any) -> tuple[NotebookNode, Any]:
    """A notebook that holds nothing of rocmlab's is left as it is."""
    from rocmlab.share.saved_outputs import outputs_of, shareable
    from rocmlab.views.view import boxed, style

    if not any("rocmlab" in output.get("metadata", {}) for output in outputs_of(notebook)):
        return notebook, resources
    notebook, resources["metadata"]["name"] = shareable(notebook, resources["metadata"]["name"], True)
    for output in outputs_of(notebook):
        if "rocmlab" in output.get("metadata", {}) and "text/html" in output.data:
            output.data["text/html"] = str(style() + boxed(_NO_PLOTS)) + output.data["text/html"]
            break
    return notebook, resources


def clean_html(html: object) -> str:
    from rocmlab.share.safe_html import cleaned
    from rocmlab.views.view import style

    return str(style() if str(html).startswith(style()) else "") + str(cleaned(str(html)))
