"""What is known about imported conversations: call types, repeats and training targets."""
