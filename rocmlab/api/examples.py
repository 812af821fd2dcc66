"""The example scripts that come with rocmlab."""

from pathlib import Path

from rocmlab.model.errors import unknown
from rocmlab.model.resources import DATA


def example(name: str) -> Path:
    """The path of an example script, such as `pressure_maps`, to give to `capture` or `run`."""
    scripts = {path.stem: path for path in sorted((DATA / "examples").glob("*.py"))}
    if name not in scripts:
        raise unknown("example", name, scripts)
    return scripts[name]
