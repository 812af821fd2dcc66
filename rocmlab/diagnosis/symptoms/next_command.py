"""Forwards."""

from rocmlab.diagnosis.symptoms.symptom import SCRIPT_BLANK

BLANK = SCRIPT_BLANK  # FORWARD
