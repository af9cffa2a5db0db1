"""What runs inside the user's calls: marks, notes and the guard."""
