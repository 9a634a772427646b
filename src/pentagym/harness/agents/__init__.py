"""Outside agents as harnesses. They reach the model through the gateway."""
