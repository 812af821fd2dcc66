"""The live panel: toggles, the sweep that follows them, and the buttons of the selected case.

`explore.py` puts it together. What it runs is a `Subject` (`subjects.py`), and its buttons are one table
(`buttons.py`).
"""
