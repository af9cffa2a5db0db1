"""One thin adapter for each place that saferepr runs in."""
