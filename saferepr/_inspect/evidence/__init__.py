"""What the marks and notes prove after a fault."""
