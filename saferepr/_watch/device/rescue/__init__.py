"""Reads the memory of a dead device, through a second process."""
