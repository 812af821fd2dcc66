"""What the recorder adds for `--wrong`: the layer trace, shared draws, and a second look at calls."""
