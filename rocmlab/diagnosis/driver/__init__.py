"""MIOpenDriver commands: from a log to cases, and from a case to commands."""
