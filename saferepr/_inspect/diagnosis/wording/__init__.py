"""Puts the facts of a diagnosis into words, with advice."""
