"""Any ATen call."""

from rocmlab.ops.aten import operator

OPERATORS = operator.OPERATORS
