"""The plots, as plotly's JSON.

run.py, comparison.py and answer.py each draw one kind of result. The other files are what they draw with.
"""
