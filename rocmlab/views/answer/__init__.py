"""The answer of `investigate` and `watch`."""
