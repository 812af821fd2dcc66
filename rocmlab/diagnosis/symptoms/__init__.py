"""A level below causes: what kind of failure a log shows, and what to run next."""
