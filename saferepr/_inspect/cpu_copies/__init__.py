"""Dead tensors to CPU ones."""
