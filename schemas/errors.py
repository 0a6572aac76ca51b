"""The errors that reach a person. Each one's text names the cause and, where it can, the fix."""


class CustomsError(Exception):
    """A check failed or something was refused."""

    exit_code = 1


class ConfigError(CustomsError):
    """The configuration, or another file that a user wrote, is wrong."""

    exit_code = 2


class Unrecordable(CustomsError):
    """No log could make an event durable, so whatever it describes must not happen."""


class TryLater(CustomsError):
    """Another service is busy or away, and may have said for how long."""

    def __init__(self, problem: str, seconds: float) -> None:
        super().__init__(problem)
        self.seconds = seconds
