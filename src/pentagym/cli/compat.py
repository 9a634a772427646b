"""`pentagym compat`."""


def compat_command() -> None:
    """Not built yet."""
