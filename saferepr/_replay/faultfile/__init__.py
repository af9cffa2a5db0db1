"""Writing, reading and keeping fault files."""
