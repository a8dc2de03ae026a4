"""The two ways in which compiling PTX can fail."""


class InvalidPtxError(Exception):
    """The text is not valid PTX, so a real driver rejects it too."""


class UnsupportedPtxError(Exception):
    """The PTX uses a feature that the emulator does not implement. The message names it."""
