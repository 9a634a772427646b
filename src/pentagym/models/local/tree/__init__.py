"""The token tree, and attention over it. Start with `token_tree`."""
