"""What `rocmlab lab` adds to JupyterLab's own export to HTML: redaction, and rocmlab's styles."""

from __future__ import annotations

from typing import Any

from markupsafe import Markup
from nbformat import NotebookNode

from rocmlab.share.safe_html import safe_html
from rocmlab.share.saved_outputs import outputs_of, shareable_copy
from rocmlab.views.view import boxed, style

HTML_EXPORT_SETTINGS = {
    "HTMLExporter.preprocessors": f"{__name__}.redact_notebook",
    "HTMLExporter.filters": f"clean_html={__name__}.clean_html",
}
_NOTICE = Markup(
    '<p class="rl-dim">Names, home folders and secrets were removed. For a page with the plots,'
    " export the notebook as Rocmlab_page.</p>"
)


def redact_notebook(notebook: NotebookNode, resources: Any) -> tuple[NotebookNode, Any]:
    """Return the notebook without private text, and with a notice of that: a preprocessor for nbconvert.

    A notebook that holds nothing of rocmlab's is left as it is.
    """
    if not any(map(_is_rocmlabs, outputs_of(notebook))):
        return notebook, resources
    notebook, name = shareable_copy(notebook, resources["metadata"]["name"], redact=True)
    resources["metadata"]["name"] = name
    for output in outputs_of(notebook):
        if _is_rocmlabs(output) and "text/html" in output.data:
            output.data["text/html"] = str(style() + boxed(_NOTICE)) + output.data["text/html"]
            break
    return notebook, resources


def clean_html(html: object) -> str:
    """Return safe HTML, with rocmlab's style sheet if it began with that.

    It replaces nbconvert's filter of this name, which shows every style sheet, and most other tags, as text.
    """
    text = str(html)
    sheet = style() if text.startswith(style()) else ""
    return str(sheet) + str(safe_html(text))


def _is_rocmlabs(output: Any) -> bool:
    return "rocmlab" in output.get("metadata", {})
