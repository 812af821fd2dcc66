"""Ready-made investigations. Each plans its cases for a machine, and says what their results show.

A new study is one file that defines a `RECIPE` (see recipe.py), and one entry in catalog.py.
"""
