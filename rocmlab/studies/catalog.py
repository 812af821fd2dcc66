"""The table of the studies. `rocmlab --help` reads it, so a study's file is imported only when it is used."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from rocmlab.model.errors import unknown_name

if TYPE_CHECKING:
    from rocmlab.studies.recipe import Recipe

# Each name is also that of a file in this folder, which defines a RECIPE. The words are for --help.
STUDIES = {
    "matrix": "PyTorch's own 60 batch norm tests",
    "conv": "ResNet-50's layers in both layouts",
    "stats": "the speed of batch_norm_stats",
    "eig": "its library, PyTorch's own checks of it, and its speed",
    "reported": "public bug reports",
}


def study_recipe(name: str) -> Recipe:
    """Return the recipe of a study. Raise LabError if there is none of that name."""
    if name not in STUDIES:
        raise unknown_name("study", name, STUDIES)
    recipe: Recipe = import_module(f"rocmlab.studies.{name}").RECIPE
    return recipe


def hunt_recipe(op: str) -> Recipe:
    """Return the recipe of the hunt of one operator, or of `all`. Raise LabError for any other name."""
    from rocmlab.studies import hunt, hunt_all

    return hunt_all.RECIPE if op == "all" else hunt.recipe_for(op)
