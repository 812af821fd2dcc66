"""The default time limits, in seconds, which the functions, the commands and the forms share.

They stand apart from the code that uses them, so that `rocmlab --help` need not import that code.
"""

TIMEOUT_S = 120.0  # for one case, one call or one run of a program
SHRINK_S = 60.0  # for `shrink`
WORKAROUND_S = 600.0  # for the search that `workaround` makes over a program's switches
INVESTIGATE_SEARCH_S = 300.0  # for the same search inside an investigation
INVESTIGATE_SHRINK_S = 15.0
