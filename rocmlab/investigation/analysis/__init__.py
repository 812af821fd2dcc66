"""Reading finished results: comparing runs, grouping findings and ranking workloads."""
