"""The torch back end, on this machine's devices."""
