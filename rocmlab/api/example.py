"""`rocmlab.example`: the example scripts that come with rocmlab."""

from pathlib import Path

from rocmlab.model.errors import unknown_name
from rocmlab.model.resources import DATA


def example(name: str) -> Path:
    """Return the path of an example script, such as `pressure_maps`, to give to `capture` or `run`."""
    scripts = {path.stem: path for path in sorted((DATA / "examples").glob("*.py"))}
    if name not in scripts:
        raise unknown_name("example", name, scripts)
    return scripts[name]
