"""What the source shows of where a value came from."""
