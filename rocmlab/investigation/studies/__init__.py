"""Ready-made investigations. Each module plans its cases for a machine, and reads their results."""
