"""Read Harbor's task folders. Start with `datasets`, which turns each folder into a `Plan`."""
