"""What leaves the machine: issues, JUnit files, and notebooks exported as one page."""
