"""Which records of a data set a batch came from."""
