"""`pentagym view`."""


def view_command() -> None:
    """Not built yet."""
