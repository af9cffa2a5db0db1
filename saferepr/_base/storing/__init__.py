"""Where saferepr writes its files, and what may go into them."""
