"""What Inductor's text of a compiled graph says, and the values that it leads to."""
