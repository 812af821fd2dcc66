"""The functions, the commands and the request records agree on their options and defaults."""

import inspect
from dataclasses import fields

import pytest

import rocmlab
from rocmlab.cli import investigate, shrink, workaround
from rocmlab.investigation.investigate.request import InvestigateRequest
from rocmlab.investigation.workaround import WorkaroundRequest

pytestmark = pytest.mark.quick


def defaults_of(function):
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


@pytest.mark.parametrize(
    ("name", "record"), [("investigate", InvestigateRequest), ("workaround", WorkaroundRequest)]
)
def test_a_request_has_its_functions_arguments(name, record):
    arguments = defaults_of(getattr(rocmlab, name))
    arguments.pop("run", None)
    assert {field.name: field.default for field in fields(record)} == arguments


@pytest.mark.parametrize(
    "command", [investigate.investigate, workaround.workaround, shrink.shrink, shrink.script]
)
def test_a_command_has_its_functions_defaults(command):
    of_command, of_function = defaults_of(command), defaults_of(getattr(rocmlab, command.__name__))
    shared = of_command.keys() & of_function.keys()
    assert "timeout" in shared
    assert {name: of_command[name] for name in shared} == {name: of_function[name] for name in shared}
