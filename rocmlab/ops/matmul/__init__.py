"""Matrix products."""

from rocmlab.ops.matmul import operator

OPERATORS = operator.OPERATORS
