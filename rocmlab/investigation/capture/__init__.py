"""Running the user's script, and turning the calls that it made into cases."""
