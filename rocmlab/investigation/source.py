"""Python source from the templates beside this file: workaround snippets and repro scripts."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from rocmlab.model.case import Case, Env


def literal(value: object) -> str:
    """The only way that text from a case enters source. ASCII, so that no console's encoding can alter it."""
    return ascii(value)


@cache
def _environment() -> Environment:
    loader = FileSystemLoader(Path(__file__).with_name("templates"))
    environment = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters["literal"] = literal
    return environment


def fill(template: str, **context: Any) -> str:
    return _environment().get_template(f"{template}.py.j2").render(**context).strip() + "\n"


def assignments(env: Env) -> str:
    """Statements that apply `env`. They need `os`."""
    return "".join(
        f"os.environ.pop({literal(name)}, None)\n"
        if value is None
        else f"os.environ[{literal(name)}] = {literal(value)}\n"
        for name, value in env.items()
    )


def conv_function(case: Case) -> str:
    return f"conv{'_transpose' if case['transposed'] else ''}{len(case['shape']) - 2}d"
