"""A finished piece of output, which shows itself in a notebook and can be exported."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Union

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from rocmlab.model.status import Status
from rocmlab.views.blocks import Figure
from rocmlab.views.hooks import before_display

TEMPLATES = Path(__file__).with_name("templates")
PLOTLY_MIME = "application/vnd.plotly.v1+json"
WIDGET = "application/vnd.jupyter.widget-view+json"
LAB_ONLY = "rl-lab-only"  # the class of an element that no shared page has

Part = Union[Markup, Figure]


@cache
def _environment() -> Environment:
    loader = FileSystemLoader(TEMPLATES)
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals["code"] = code
    return environment


def render(template: str, **context: Any) -> Markup:
    """Fill a template. Everything that is not `Markup` is escaped."""
    return Markup(_environment().get_template(template).render(**context))


def code(text: str, name: str = "") -> Markup:
    """Return a box of text with a Copy button. With a file's `name`, it can be downloaded too."""
    return render("code.html.j2", text=text, name=name)


@cache
def style() -> Markup:
    """Return every style sheet in templates/ as one element."""
    sheets = "\n".join(path.read_text(encoding="utf-8") for path in sorted(TEMPLATES.glob("*.css")))
    return Markup(f"<style>{sheets}</style>")


def boxed(html: Markup) -> Markup:
    """Give `html` rocmlab's styles, and keep JupyterLab from typesetting the dollar signs in a log."""
    return Markup('<div class="rl tex2jax_ignore mathjax_ignore">{}</div>').format(html)


@dataclass(frozen=True)
class View:
    """A result as a notebook shows it: pieces of HTML and figures, and what they add up to.

    An export leads with the `headline` and the `machine` of each view that it holds.
    """

    headline: str
    parts: tuple[Part, ...]
    finding: bool = False
    machine: str = ""
    minor: bool = False  # every finding is minor
    gaps: tuple[str, ...] = ()  # as in Status
    caveat: str = ""  # what the result cannot show, whatever its verdict
    example: bool = False  # it is of something that comes with rocmlab, not of the user's
    label: str = ""  # its word in an export's lead, where it is a step after a finding: workaround, script
    command_lines: tuple[tuple[str, ...], ...] = ()  # of its programs, whose values a shared page hides

    @property
    def overall_status(self) -> Status:
        return Status(self.finding, self.minor, self.gaps)

    @property
    def summary(self) -> dict[str, Any]:
        """What a saved notebook holds of it, beside its parts."""
        return {name: value for name, value in vars(self).items() if name != "parts"}

    def outputs(self) -> Iterator[dict[str, Any]]:
        """Yield each part as a notebook's output. The first brings the styles and the summary."""
        for index, part in enumerate(self.parts):
            is_first = index == 0
            data: dict[str, Any] = {"text/plain": self.headline if is_first else ""}
            if isinstance(part, Markup):
                data["text/html"] = str((style() if is_first else Markup()) + boxed(part))
            else:
                data[PLOTLY_MIME] = part
            yield {"data": data, "metadata": {"rocmlab": self.summary} if is_first else {}}

    def _ipython_display_(self) -> None:
        from IPython.display import publish_display_data

        if self.headline:
            for hook in before_display:
                hook(self)
        for output in self.outputs():
            publish_display_data(**output)  # type: ignore[no-untyped-call]


class Displayed:
    """A result that shows its `view` as a cell's last line."""

    def view(self) -> View:
        raise NotImplementedError

    def _ipython_display_(self) -> None:
        self.view()._ipython_display_()
