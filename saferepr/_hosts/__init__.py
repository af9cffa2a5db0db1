"""The names that editor plugins call in whichever copy of saferepr is installed."""
