"""What kind of failure a log shows, even where its cause is not known, and what to run next."""
