"""Batch norm, its statistics, and upstream's tests of it."""

from rocmlab.ops.batchnorm import matrix, operator, stats

OPERATORS = (*operator.OPERATORS, *matrix.OPERATORS, *stats.OPERATORS)
