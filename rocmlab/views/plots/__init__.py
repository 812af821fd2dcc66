"""The plots, as plotly's JSON."""
