"""What each operator requires of its operands."""
