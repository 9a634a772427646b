"""Other frameworks, one module each. Each is imported only when an address names it."""
