"""Scaled dot-product attention."""

from rocmlab.ops.attention import operator

OPERATORS = operator.OPERATORS
