"""From a finding onwards: capture, shrink, workaround, script, compare."""
