"""The times of a program's compiled functions, as its result keeps them in its `details`."""

from __future__ import annotations

from dataclasses import astuple, dataclass, fields

from rocmlab.model.result import Result


@dataclass(frozen=True)
class FunctionTimes:
    """One function's microseconds. Those of a warm call are 0 if it could not be called again."""

    compile_us: float = 0.0  # in the calls that compiled something, backward passes included
    compiled_us: float = 0.0  # the median of a warm call
    compiled_spread_us: float = 0.0
    eager_us: float = 0.0  # of the same call, uncompiled
    eager_spread_us: float = 0.0
    backward: float = 0  # 1 if those calls include their backward pass

    @property
    def speedup(self) -> float | None:
        """Eager's time over the compiled one's, if both are known."""
        return self.eager_us / self.compiled_us if self.eager_us and self.compiled_us > 1e-6 else None

    @property
    def differs_from_eager(self) -> bool:
        """Whether the two times are further apart than their spreads, and than a tenth."""
        spread = (self.compiled_spread_us + self.eager_spread_us) / 2
        return abs(self.compiled_us - self.eager_us) > max(spread, min(self.compiled_us, self.eager_us) / 10)


def function_times(result: Result) -> dict[str, FunctionTimes]:
    """Return the times of each function that a program has compiled, by its name."""
    known = {field.name for field in fields(FunctionTimes)}
    return {
        name: FunctionTimes(**{key: value for key, value in times.items() if key in known})
        for name, times in result.details.get("functions", {}).items()
    }


def total_times(result: Result) -> FunctionTimes:
    """Return the time of all of a program's compiling, and of one warm call of each compiled function."""
    each = function_times(result).values()
    return FunctionTimes(*map(sum, zip(*map(astuple, each))))
