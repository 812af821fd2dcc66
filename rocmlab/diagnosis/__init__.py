"""What can be told without running anything.

That is a log's known causes and its symptom, the commands that ROCm's libraries logged in it, and the backend
that a build of torch will choose. `diagnose.py` leads from a log to its diagnosis.
"""
