"""What runs while the program is healthy."""
