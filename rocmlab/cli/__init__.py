"""The commands. Each parses its words, calls the file of the same name in `api`, and prints."""
