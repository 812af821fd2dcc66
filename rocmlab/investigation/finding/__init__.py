"""One finding of a run: choosing it and a machine for it, and gathering what a maintainer asks for."""
