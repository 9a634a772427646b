"""Tasks, a harness and a reward together: defining, loading and mixing environments."""
