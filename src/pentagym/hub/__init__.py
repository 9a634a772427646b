"""Write, find and install environments: `pentagym new`, `list` and `add`."""
