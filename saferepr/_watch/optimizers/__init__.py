"""Which steps of optimizers and schedulers the host has counted and the device never ran."""
