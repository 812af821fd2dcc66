"""`python -m rocmlab` is the `rocmlab` command."""

from rocmlab.cli.main import main

main()
