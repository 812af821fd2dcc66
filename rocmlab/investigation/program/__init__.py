"""The user's own program: what is started, the changes made to it, and how one run is followed and ends."""
