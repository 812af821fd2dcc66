"""Logs, known failures, the doctor, toolchain probes and command logs."""
