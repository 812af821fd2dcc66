"""Making a failed case fail again, shrinking it, and writing it as a script."""
