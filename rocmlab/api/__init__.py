"""The public functions and their result classes, in files that are named after the functions.

Each checks its arguments, builds a request, calls the rooms below, and returns a result that displays itself.
"""
