"""Forwards."""

from rocmlab.diagnosis.diagnose import Diagnosis as Diagnosis  # FORWARD
