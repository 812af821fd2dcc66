"""The one recorder. It runs inside the user's program, for investigate, capture and watch."""
