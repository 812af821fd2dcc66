"""A server as a program that ends: its requests are recorded once, and sent again to each later run."""
