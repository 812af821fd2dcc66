"""What a user's program can call, as JSON.

To freeze a release, save what `python -m tests.released.surface` prints as `frozen/<commit>.json`, and
delete the attributes that its user docs do not show.
"""

import inspect
import json
import re
import typing

import typer

import rocmlab
from rocmlab.cli.main import build
from rocmlab.model.resources import NOTEBOOKS


def functions():
    """Return each public function's parameters, in order, with their kinds and defaults."""
    public = {name: getattr(rocmlab, name) for name in rocmlab.__all__}
    return {
        name: [
            str(parameter.replace(annotation=parameter.empty))
            + " (keyword)" * (parameter.kind == parameter.KEYWORD_ONLY)
            for parameter in inspect.signature(value).parameters.values()
        ]
        for name, value in public.items()
        if not inspect.isclass(value)
    }


def _public_names(thing):
    names = {*dir(thing), *getattr(thing, "__dataclass_fields__", ())}
    return sorted(name for name in names if not name.startswith("_"))


def _returned_by(function):
    """Return the public names of the classes that a function is declared to return."""
    declared = inspect.unwrap(function)
    returned = eval(declared.__annotations__["return"], declared.__globals__)
    return sorted({name for kind in typing.get_args(returned) or [returned] for name in _public_names(kind)})


def attributes():
    """Return the public attributes of what the functions return, by the name that the docs give each."""
    run = rocmlab.load("recorded:h100-batchnorm")
    result = run.results[0]
    diagnosis = rocmlab.diagnose(example="batchnorm")
    listing = rocmlab.replay(example=True, list_only=True)
    things = {
        "run": run,
        "result": result,
        "case": result.case,
        "check": result.checks[0],
        "latency": result.latency,
        "machine": run.machine,
        "diagnosis": diagnosis,
        "facts": diagnosis.facts,
        "finding": diagnosis.findings[0],
        "fix": diagnosis.findings[0].fixes[0],
        "symptom": rocmlab.diagnose(example="memory-fault").symptom,
        "listing": listing,
        "comparison": rocmlab.compare(run, run),
    }
    names = {name: _public_names(thing) for name, thing in things.items()}
    for slow in ("investigate", "workaround", "script", "study"):
        names[slow] = _returned_by(getattr(rocmlab, slow))
    return {**names, "rocmlab": sorted(rocmlab.__all__), "frame": list(run.frame.columns)}


def flags(command=None, path="rocmlab"):
    command = command or typer.main.get_command(build())
    options = {path: sorted(o for p in command.params for o in (*p.opts, *p.secondary_opts) if o[0] == "-")}
    for name, below in getattr(command, "commands", {}).items():
        options.update(flags(below, f"{path} {name}"))
    return options


def notebooks():
    found = {}
    for path in sorted(NOTEBOOKS.glob("*.ipynb")):
        cells = json.loads(path.read_bytes())["cells"]
        tagged = ("".join(c["source"]) for c in cells if "parameters" in c["metadata"].get("tags", ()))
        found[path.stem] = re.findall(r"^(\w+) =", "\n".join(tagged), re.M)
    return found


def surface():
    return {
        "functions": functions(),
        "attributes": attributes(),
        "flags": flags(),
        "notebooks": notebooks(),
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
