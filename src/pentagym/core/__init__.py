"""The records and errors that every stage shares. Nothing here reads files or the network."""
