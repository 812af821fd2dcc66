"""A failure of rocmlab's own code says nothing of torch."""

import pytest

BROKEN = """
import {module} as module
def broken(*args, **kwargs):
    raise RuntimeError("a slip")
module.{name} = broken
"""


@pytest.mark.parametrize(
    ("module", "name", "doing"),
    [
        ("rocmlab.ops", "operators", "loading the operator"),
        ("rocmlab.ops.core.lines", "inputs", "building the inputs"),
        ("rocmlab.ops.core.budget", "Comparison.add", "judging"),
    ],
)
def test_it_is_named_as_ours_and_is_neither_a_finding_nor_a_pass(check, module, name, doing):
    run = check("conv", shape="1x2x5x5", fault=BROKEN.format(module=module, name=name))
    (result,) = run.results
    assert result.is_own_error and not run.findings
    assert f"rocmlab's own error while {doing}" in result.message and "a slip" in result.log
    assert run.overall_status.exit_status() == 2
