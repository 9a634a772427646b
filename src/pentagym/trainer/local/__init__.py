"""The torch back end, on this machine's devices. Start with `backend`, then `replica`."""

# First, since it configures torch before importing it, and says how to install it if it is missing.
import pentagym.models.local  # noqa: F401
