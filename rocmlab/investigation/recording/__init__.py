"""Reading what the recorder wrote during a run of the user's program."""
