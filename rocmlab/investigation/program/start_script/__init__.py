"""Learning which Python program a start script (.sh, .bat or .cmd) starts, and how, without running it."""
