"""What everything needs."""
