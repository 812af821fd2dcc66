"""Probes that run the real compilers and build tools."""
