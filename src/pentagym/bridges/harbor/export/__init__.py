"""A sandbox environment as Harbor task folders. Start with `package`."""
