"""Where users meet saferepr."""
