"""Running a fault file on the CPU."""
