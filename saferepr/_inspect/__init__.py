"""What runs when someone looks: at a stop, or after a fault."""
