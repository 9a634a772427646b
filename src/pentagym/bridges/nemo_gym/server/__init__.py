"""An environment served to NeMo Gym. Start with `app`."""
