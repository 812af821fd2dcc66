"""Running a program under the recorder, and what that shows."""
