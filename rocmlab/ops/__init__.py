"""One module for each family of operators. Each lists its own in `OPERATORS`."""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module

from rocmlab.model.errors import unknown_name
from rocmlab.ops.core.spec import Operator


@cache
def operators() -> Mapping[str, Operator]:
    """Return every operator by name. A new module in this folder is found without being listed."""
    modules = (import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {op.name: op for module in modules for op in getattr(module, "OPERATORS", ())}


def operator(name: str) -> Operator:
    """Return the operator of this name, or raise LabError."""
    if name not in operators():
        raise unknown_name("operator", name, (op.name for op in operators().values() if op.listed))
    return operators()[name]
