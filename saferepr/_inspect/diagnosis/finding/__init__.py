"""Finds the facts of a diagnosis in the evidence."""
