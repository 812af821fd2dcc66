"""What every operator is built from. Nothing here names one."""
