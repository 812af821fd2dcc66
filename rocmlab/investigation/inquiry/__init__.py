"""From a program to the guilty call and a fix that is proven on it."""
