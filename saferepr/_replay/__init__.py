"""Choose a start, write the fault file, run it in a child process."""
