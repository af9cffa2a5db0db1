"""The recorder's hot path in C++, which is compiled on the user's machine, for their torch."""
