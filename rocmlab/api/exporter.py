"""rocmlab's entry in JupyterLab's export menu, and in `jupyter nbconvert`. An entry point names its class."""

from __future__ import annotations

from typing import Any

from nbconvert.exporters.exporter import Exporter
from traitlets import Bool, default


class PageExporter(Exporter):
    """The page that `rocmlab report NOTEBOOK.ipynb` writes."""

    export_from_notebook = "rocmlab page"
    output_mimetype = "text/html"
    redact = Bool(True, help="Remove names, home paths, serials and tokens.").tag(config=True)

    @default("file_extension")
    def _default_extension(self) -> str:
        return ".html"

    def from_notebook_node(self, nb: Any, resources: Any = None, **options: Any) -> Any:
        """Return the page and the resources.

        It skips nbconvert's preprocessors, one of which runs the notebook if it is configured to.
        """
        from rocmlab.share.notebook_page import notebook_page  # Jupyter loads every exporter to list them

        resources = self._init_resources(resources)  # type: ignore[no-untyped-call]
        return notebook_page(nb, resources["metadata"]["name"], self.redact).html, resources
