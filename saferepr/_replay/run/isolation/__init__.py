"""Keeps a replay from harm: off the GPU, the user's files and the network."""
