"""A training run's metrics, in its folder and in outside trackers. Start with `metrics`."""
