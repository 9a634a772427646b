"""`make gpu`: checks and timings with random models and no network. See docs/gpu.md."""
