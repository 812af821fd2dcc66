"""Forwards."""

from rocmlab.diagnosis.diagnose import diagnose_log as diagnose_log  # FORWARD

diagnose_text = diagnose_log  # FORWARD
