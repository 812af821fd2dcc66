"""The user's own program as a case: running it under variables, switches and builds, and mending it."""
