"""The answer of `why`: the backend and layout that a ROCm build is predicted to choose, and the reasons."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from rocmlab.diagnosis.prediction import UNKNOWN, Prediction
from rocmlab.model.case import format_setting
from rocmlab.views.blocks import (
    Badge,
    Banner,
    Block,
    Bullets,
    ByFormat,
    Column,
    Folded,
    Inline,
    Paragraph,
    Table,
    aside,
    prose,
    strong,
)
from rocmlab.views.document import Document, Documented

if TYPE_CHECKING:
    import pandas

MOST_ROWS = 200
DISCLAIMER = "Predicted from torch's source and pull requests. Nothing was run."
_COLUMNS = (
    Column("case", wraps=True),
    Column(ByFormat(html="predicted backend, and why", text="backend")),
    Column(ByFormat(html="predicted layout, and why", text="layout")),
    Column("why", wraps=True, formats=("text",)),
)


@dataclass(frozen=True, repr=False)
class Why(Documented):
    """`predictions`, `frame` and `to_dict`. As a cell's last line it shows each deciding condition."""

    predictions: tuple[Prediction, ...]

    @property
    def headline(self) -> str:
        first = self.predictions[0]
        if len(self.predictions) == 1:
            layout = "" if first.layout.value == "none" else f", layout {first.layout.value}"
            return f"Predicted: backend {first.backend.value}{layout}."
        counts = Counter(prediction.backend.value for prediction in self.predictions)
        backends = ", ".join(f"{number:,} {backend}" for backend, number in counts.most_common())
        return f"Predicted for {len(self.predictions):,} cases: {backends}."

    @property
    def subject(self) -> str:
        """The settings and builds that all the rows share."""
        varied, first = self._varied_settings(), self.predictions[0]
        main = ("op", "shape", "dtype", "layout", "mode", *first.case.env)
        builds = "; ".join(dict.fromkeys(str(prediction.build) for prediction in self.predictions))
        return f"{first.case.label(name for name in main if name not in varied)} on {builds}"

    def _varied_settings(self) -> list[str]:
        rows = [_settings(prediction) for prediction in self.predictions]
        return [name for name, value in rows[0].items() if any(row[name] != value for row in rows)]

    def rows(self) -> list[tuple[str, Prediction]]:
        """Return the predictions to show, each named by what tells it from the others."""
        varied = self._varied_settings()
        rows = []
        for prediction in self.predictions[:MOST_ROWS]:
            settings = _settings(prediction)
            label = " · ".join(format_setting(name, settings[name]) for name in varied)
            rows.append((label or prediction.case.label(), prediction))
        return rows

    def to_dict(self) -> dict[str, Any]:
        return {"predictions": [_as_json(prediction) for prediction in self.predictions]}

    @property
    def frame(self) -> pandas.DataFrame:
        """One row for each case and build."""
        import pandas

        return pandas.DataFrame(
            {
                **_settings(prediction),
                "predicted_backend": prediction.backend.value,
                "backend_because": prediction.backend.because,
                "predicted_layout": prediction.layout.value,
                "layout_because": prediction.layout.because,
            }
            for prediction in self.predictions
        )

    def document(self) -> Document:
        return why_document(self)

    def __repr__(self) -> str:
        return f"<{self.headline}>"


def why_document(why: Why) -> Document:
    """Return the predictions as a table, each with the condition that decides it and that rule's source."""
    shown = why.rows()
    cited = (choice.source for _, prediction in shown for choice in (prediction.backend, prediction.layout))
    sources = list(dict.fromkeys(filter(None, cited)))
    rows = []
    for label, prediction in shown:
        backend, layout = prediction.backend, prediction.layout
        notes = ByFormat(html=tuple(map(aside, prediction.notes)))
        rows.append(
            (
                label,
                (_choice(backend.value, backend.because, backend.source, sources), notes),
                _choice(layout.value, layout.because, layout.source, sources),
                " ".join((backend.because, layout.because, *prediction.notes)),
            )
        )
    remarks, machines = [ByFormat(html=why.subject)], (ByFormat(text=why.subject), DISCLAIMER)
    blocks: list[Block] = [
        Banner(why.headline, "plain", remarks, machines, text_layout="last"),
        Table(_COLUMNS, rows, css="", plain_titles="none"),
    ]
    if left_out := len(why.predictions) - len(shown):
        html = prose(f"{left_out} more are in `.frame`.")
        blocks.append(Paragraph(ByFormat(html, text=f"--json has the other {left_out:,}."), dim=True))
    blocks.append(Folded("Sources", [Bullets(sources, numbered=True)]))
    return Document(why.headline, blocks)


def _choice(value: str, because: str, source: str, sources: list[str]) -> Inline:
    """Return a predicted value. HTML puts its reason below it, with the number of its source."""
    shown: Inline = strong(value)
    if value == UNKNOWN:
        shown = Badge(value, "warn", "?")
    elif value == "error":
        shown = Badge(value, "bad", "!")
    reference = f" [{sources.index(source) + 1}]" if source else ""
    return shown, ByFormat(html=aside(because + reference))


def _settings(prediction: Prediction) -> dict[str, str]:
    build = prediction.build
    return {"torch": build.torch, "rocm": build.rocm, **prediction.case.settings}


def _as_json(prediction: Prediction) -> dict[str, Any]:
    return {
        "case": prediction.case.to_json(),
        "torch": prediction.build.torch,
        "rocm": prediction.build.rocm,
        "fork": prediction.build.fork,
        "backend": asdict(prediction.backend),
        "layout": asdict(prediction.layout),
        "notes": list(prediction.notes),
    }
