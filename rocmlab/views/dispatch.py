"""Predicted backends and layouts, and where a run differs from them."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from rocmlab.diagnosis.dispatch import UNKNOWN, Prediction, surprise
from rocmlab.model.case import phrase
from rocmlab.model.record import RunRecord
from rocmlab.views.view import Displayed, View, render

if TYPE_CHECKING:
    import pandas

MOST_ROWS = 200
MOST_SURPRISES = 3
DISCLAIMER = "Predicted from torch's source and pull requests. Nothing was run."


def surprises(run: RunRecord) -> list[str]:
    """One remark for each way in which a run on ROCm differs from the prediction."""
    found = Counter(filter(None, (surprise(result, run.machine_of(result)) for result in run.results)))
    remarks = [f"{n:,} case{'s' * (n > 1)} against the prediction. {text}" for text, n in found.most_common()]
    if len(remarks) > MOST_SURPRISES:
        remarks[MOST_SURPRISES:] = [
            f"Other differences from the prediction: {len(remarks) - MOST_SURPRISES}."
        ]
    return remarks


def _settings(prediction: Prediction) -> dict[str, str]:
    build = prediction.build
    return {"torch": build.torch, "rocm": build.rocm, **prediction.case.settings}


@dataclass(frozen=True, repr=False)
class Why(Displayed):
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
        """What all the rows share."""
        varied, first = self._varied(), self.predictions[0]
        main = ("op", "shape", "dtype", "layout", "mode", *first.case.env)
        builds = "; ".join(dict.fromkeys(str(prediction.build) for prediction in self.predictions))
        return f"{first.case.label(name for name in main if name not in varied)} on {builds}"

    def _varied(self) -> list[str]:
        rows = [_settings(prediction) for prediction in self.predictions]
        return [name for name, value in rows[0].items() if any(row[name] != value for row in rows)]

    def rows(self) -> list[tuple[str, Prediction]]:
        """The predictions to show, each named by what tells it from the others."""
        varied = self._varied()
        return [
            (" · ".join(phrase(name, _settings(one)[name]) for name in varied) or one.case.label(), one)
            for one in self.predictions[:MOST_ROWS]
        ]

    def to_dict(self) -> dict[str, Any]:
        return {
            "predictions": [
                {
                    "case": one.case.to_json(),
                    "torch": one.build.torch,
                    "rocm": one.build.rocm,
                    "fork": one.build.fork,
                    "backend": asdict(one.backend),
                    "layout": asdict(one.layout),
                    "notes": list(one.notes),
                }
                for one in self.predictions
            ]
        }

    @property
    def frame(self) -> pandas.DataFrame:
        """One row for each case and build."""
        import pandas

        return pandas.DataFrame(
            {
                **_settings(one),
                "predicted_backend": one.backend.value,
                "backend_because": one.backend.because,
                "predicted_layout": one.layout.value,
                "layout_because": one.layout.because,
            }
            for one in self.predictions
        )

    def view(self) -> View:
        rows = self.rows()
        cited = (answer.source for _, one in rows for answer in (one.backend, one.layout))
        page = render(
            "dispatch.html.j2",
            tone="plain",
            headline=self.headline,
            remarks=[self.subject],
            machines=[DISCLAIMER],
            rows=rows,
            left_out=len(self.predictions) - len(rows),
            sources=list(dict.fromkeys(filter(None, cited))),
            unknown=UNKNOWN,
        )
        return View(self.headline, (page,))

    def __repr__(self) -> str:
        return f"<{self.headline}>"
