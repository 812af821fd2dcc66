"""The doctor: checking an installation, from its files to real operator runs.

survey.py gathers the facts, the *_checks.py files judge them, and examine.py lists the checks in order.
"""
