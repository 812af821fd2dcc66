"""A page of its own: one HTML file that needs no network."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import re
from collections.abc import Iterable

from markupsafe import Markup

from rocmlab.privacy.redact import Redactor
from rocmlab.views.blocks import Figure
from rocmlab.views.view import LAB_ONLY, TEMPLATES, View, code, render, style

_PLOT = Markup('<div class="rl-plot" data-figure="{}"></div>')


def plot_html(figure: Figure) -> Markup:
    """Return the element that page.js draws a figure in."""
    return _PLOT.format(json.dumps(figure))


def _script_digests(scripts: Iterable[str]) -> Markup:
    """Return what the page's security policy lets run: these scripts, and the handlers of a code box."""
    handlers = map(html.unescape, re.findall(r' on\w+="([^"]*)"', code("", "name")))
    digests = (hashlib.sha256(script.encode()).digest() for script in (*scripts, *handlers))
    return Markup(" ".join(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests))


def page(title: str, body: Markup) -> str:
    """Return a whole HTML file around `body`. It holds plotly's library only if there is a figure to draw."""
    from plotly.offline import get_plotlyjs

    scripts = []
    if "data-figure=" in body:
        scripts = [Markup(get_plotlyjs()), Markup((TEMPLATES / "page.js").read_text(encoding="utf-8"))]
    allowed = _script_digests(scripts)
    return str(
        render("page.html.j2", title=title, body=body, style=style(), scripts=scripts, allowed=allowed)
    )


def _without_lab_only(part: Markup) -> Markup:
    if LAB_ONLY not in part:
        return part
    from bs4 import BeautifulSoup

    tree = BeautifulSoup(part, "html.parser")
    for element in tree.find_all(class_=LAB_ONLY):
        element.extract()
    return Markup(tree.decode())


def view_page(view: View, title: str, redact: bool) -> str:
    """Return a view as a page of its own."""
    parts = [_without_lab_only(part) if isinstance(part, Markup) else part for part in view.parts]
    if redact:
        texts = (part.unescape() for part in parts if isinstance(part, Markup))
        redactor = Redactor(*texts, command_lines=view.command_lines)
        parts = [redactor.html(part) if isinstance(part, Markup) else redactor.data(part) for part in parts]
        title = redactor(title)
    return page(title, Markup().join(part if isinstance(part, Markup) else plot_html(part) for part in parts))
