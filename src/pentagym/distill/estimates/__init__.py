"""The time and memory that distilling will take on this machine. Start with `sizing`."""
