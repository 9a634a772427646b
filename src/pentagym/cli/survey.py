"""`pentagym survey`."""


def survey_command() -> None:
    """Not built yet."""
