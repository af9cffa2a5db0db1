"""Evidence to a diagnosis, and its report."""
