"""Where a frame can soundly start again."""
