"""Forwards."""

from rocmlab.diagnosis.known_failures import known_failure

failure = known_failure  # FORWARD
