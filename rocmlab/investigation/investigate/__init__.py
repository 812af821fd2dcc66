"""From a program to the faulty call and a fix that is proven on it. Start at `steps.py`."""
