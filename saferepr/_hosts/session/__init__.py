"""Turning saferepr on and off, and reporting a fault once."""
