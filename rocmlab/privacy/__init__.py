"""What is private, and the one redaction that serves pages, issues, scripts and text."""
