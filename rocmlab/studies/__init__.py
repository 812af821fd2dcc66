"""Ready-made investigations. Each plans its cases for a machine, and says what their results show."""
