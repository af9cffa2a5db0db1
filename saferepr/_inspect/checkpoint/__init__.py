"""The checkpoint: the training state as it was at the culprit, in a plain file of torch's."""
