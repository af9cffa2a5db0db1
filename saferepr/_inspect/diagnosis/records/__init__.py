"""Traces the bad value to the records of a data set."""
