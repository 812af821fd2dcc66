"""Checking an installation, from its files to real operator runs."""
