"""What programs can rely on, as JSON. `python -m tests.released.surface` prints it, to freeze a release."""

import inspect
import json
import re

import typer

import rocmlab
from rocmlab.cli.main import build
from rocmlab.model.resources import NOTEBOOKS


def functions():
    """Each parameter, in order, with its kind and default."""
    found = {name: getattr(rocmlab, name) for name in rocmlab.__all__}
    return {
        name: [
            str(parameter.replace(annotation=parameter.empty))
            + " (keyword)" * (parameter.kind == parameter.KEYWORD_ONLY)
            for parameter in inspect.signature(value).parameters.values()
        ]
        for name, value in found.items()
        if not inspect.isclass(value)
    }


def attributes():
    run = rocmlab.load("recorded:h100-batchnorm")
    result = run.results[0]
    held = {"Run": run, "Result": result, "Case": result.case, "Check": result.checks[0]}
    held.update({"Latency": result.latency, "Machine": run.machine})
    names = {kind: [name for name in dir(value) if name[0] != "_"] for kind, value in held.items()}
    return {**names, "rocmlab": sorted(rocmlab.__all__), "frame": list(run.frame.columns)}


def flags(command=None, path="rocmlab"):
    command = command or typer.main.get_command(build())
    found = {path: sorted(o for p in command.params for o in (*p.opts, *p.secondary_opts) if o[0] == "-")}
    for name, below in getattr(command, "commands", {}).items():
        found.update(flags(below, f"{path} {name}"))
    return found


def notebooks():
    found = {}
    for path in sorted(NOTEBOOKS.glob("*.ipynb")):
        cells = json.loads(path.read_bytes())["cells"]
        tagged = ("".join(c["source"]) for c in cells if "parameters" in c["metadata"].get("tags", ()))
        found[path.stem] = re.findall(r"^(\w+) =", "\n".join(tagged), re.M)
    return found


def surface():
    return {part.__name__: part() for part in (functions, attributes, flags, notebooks)}


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
