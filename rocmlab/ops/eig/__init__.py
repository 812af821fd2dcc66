"""The eigenvalue solvers, and upstream's tests of them."""

from rocmlab.ops.eig import checks, operator

OPERATORS = (*operator.OPERATORS, *checks.OPERATORS)
