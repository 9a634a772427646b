"""The programs that can isolate a sandbox, and the choice among them."""
