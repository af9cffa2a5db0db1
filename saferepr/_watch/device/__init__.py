"""Health, marks, witnesses, the age of an allocation, and rescue."""
