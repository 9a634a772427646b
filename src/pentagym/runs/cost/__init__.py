"""What a run cost: prices for tokens and time, and what failed attempts spent."""
