"""`capture`: a query over one watched run, whose ranked calls are then checked and timed by themselves."""
