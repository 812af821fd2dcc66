"""Layer traces against each other, such as a Radeon's and a colleague's: where their runs part."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rocmlab.investigation.analysis.layer_comparison import LayerComparison
from rocmlab.model.status import Status
from rocmlab.model.words import spell_option
from rocmlab.views.blocks import Banner, Block, Only, Paragraph, Stack, prose
from rocmlab.views.document import READABLE_WIDTH, Document, Documented
from rocmlab.views.layers import comparison_sentence, comparisons_as_json, place_of
from rocmlab.views.plots.layers import parting_plot

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, repr=False)
class TraceComparison(Documented):
    """`frame` and `to_dict`. As a cell's last line it shows where the later traces part from the first."""

    machine: str  # of the first trace
    comparisons: tuple[LayerComparison, ...]  # one for each later trace
    is_thinned: bool = False  # a trace has only the first passes of its layers

    @property
    def overall_status(self) -> Status:
        """A finding if two runs part beyond rounding, and incomplete if too little could be compared."""
        gaps = tuple(comparison.gap for comparison in self.comparisons if comparison.gap)
        return Status(any(comparison.fault for comparison in self.comparisons), gaps=gaps)

    @property
    def headline(self) -> str:
        if fault := next(filter(None, (comparison.fault for comparison in self.comparisons)), None):
            return f"The runs part beyond rounding in {place_of(fault)}."
        if gaps := self.overall_status.gaps:
            return f"The comparison is incomplete: {'; '.join(gaps)}."
        return "No layer differs by more than its inputs and rounding explain."

    def to_dict(self) -> dict[str, Any]:
        """Return what `rocmlab compare --json` prints."""
        state = self.overall_status.state
        return {"state": state, "machine": self.machine, "compared": comparisons_as_json(self.comparisons)}

    @property
    def frame(self) -> pandas.DataFrame:
        """One row for each tensor that a later trace shares with the first."""
        import pandas

        rows = []
        for comparison in self.comparisons:
            for _, tensor, difference, parting in comparison.tensors:
                where = tensor.step.site.module, tensor.step.site.line, tensor.step.name
                rows.append(
                    (comparison.other, *where, tensor.dtype, difference, parting.why if parting else "")
                )
        return pandas.DataFrame(rows, columns=["run", "layer", "line", "op", "dtype", "difference", "apart"])

    def document(self) -> Document:
        status, remarks = self.overall_status, [*map(comparison_sentence, self.comparisons)]
        if self.is_thinned:
            remarks.append("The runs were long, so each layer's first passes were compared.")
        if status.finding:
            remarks.append(
                "Traces do not tell which run is right. On either machine, investigate the program with "
                f"{spell_option('against')} and the other trace: that judges the call against float64."
            )
        blocks: list[Block] = [
            Banner(self.headline, status.tone, machines=[self.machine]),
            Stack([Paragraph(prose(remark)) for remark in remarks]),
            Only(("html",), lambda: filter(None, map(parting_plot, self.comparisons))),
        ]
        return Document(
            self.headline, blocks, status, machine=self.machine, label="comparison", text_width=READABLE_WIDTH
        )

    def __repr__(self) -> str:
        return self.document().text()
