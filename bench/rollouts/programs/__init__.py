"""What each contestant runs. They run with this folder on their path, peers in their own Python."""
