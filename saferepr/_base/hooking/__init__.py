"""The means by which saferepr enters other code: patches, import hooks and untraced calls."""
