"""Getting a run into the loop and out of it: starting, resuming, loading and ending."""
