"""What is done about a faulty custom operator: it is run in a wider dtype, or on the CPU."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

from rocmlab.investigation.investigate.work_search import ChangeToTry, WorkSearch
from rocmlab.investigation.program.change import Change
from rocmlab.model.call import ITEM_BYTES
from rocmlab.ops.core.custom_operators import remedy_on_copies

RIGHT_ON_COPIES = "Repeated on the same inputs the call was wrong again, and with this it was right."


class CustomOperatorSearch(WorkSearch):
    """Yields the ways of running a custom operator that have given its right result, or that might."""

    def changes(self) -> Generator[ChangeToTry]:
        culprit, facts = self.culprit, self.culprit.facts
        narrow = facts.get("dtype") or (culprit.result and culprit.result.case.get("dtype"))
        if narrow not in ITEM_BYTES:
            return
        is_tested = "right_with" in facts
        for route in facts["right_with"] if is_tested else self._untested_routes(narrow):
            dtypes = facts.get("output_dtypes", ())
            remedy = remedy_on_copies(culprit.function, narrow, route["wide"], route["on_cpu"], dtypes)
            yield ChangeToTry(Change.of_remedy(remedy), RIGHT_ON_COPIES if is_tested else "")

    def _untested_routes(self, narrow: str) -> list[dict[str, Any]]:
        """Return what to try for a call that has crashed, hung or raised, and so was not repeated."""
        is_16_bit = ITEM_BYTES[narrow] == 2
        routes = [{"on_cpu": False, "wide": "float32" if is_16_bit else "float64"}] * (narrow != "float64")
        if self.machine.kind != "cpu":
            routes.append({"on_cpu": True, "wide": "float32" if is_16_bit else narrow})
        return routes
