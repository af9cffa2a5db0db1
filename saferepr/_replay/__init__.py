"""Running a fault again on the CPU."""
