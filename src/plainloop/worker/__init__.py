"""Workers, which do the runs that were submitted."""
