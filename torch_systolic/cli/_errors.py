"""How a subcommand fails."""


class CommandError(Exception):
    """Ends the command with a message in place of a traceback."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status
