import pytest

import rocmlab

pytestmark = pytest.mark.quick


def injected(source):
    """The namespace as it is in the cell after the one that papermill adds."""
    namespace = {"In": ["", "flag = True\nsize = 3\nname = ''", f"# Parameters\n{source}", "parameters()"]}
    for cell in namespace["In"][:-1]:
        exec(cell, namespace)
    rocmlab.parameters(namespace)
    return namespace["flag"], namespace["size"], namespace["name"]


def test_parameters_take_the_types_of_their_defaults():
    assert injected("flag = 'false'\nsize = '5'\nname = 7") == (False, 5, "7")


@pytest.mark.parametrize(("source", "says"), [("flga = 1", "did you mean flag"), ("size = 1.5", "whole")])
def test_a_bad_parameter_is_an_error(source, says):
    with pytest.raises(rocmlab.LabError, match=says):
        injected(source)
