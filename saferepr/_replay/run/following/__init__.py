"""Sees the operators of a replay: checks their operands, and follows values to their origins."""
