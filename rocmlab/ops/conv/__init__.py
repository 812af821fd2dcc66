"""Convolution."""

from rocmlab.ops.conv import operator

OPERATORS = operator.OPERATORS
