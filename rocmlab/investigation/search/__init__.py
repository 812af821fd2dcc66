"""Finding a change that mends a call or a program, and proving it."""
