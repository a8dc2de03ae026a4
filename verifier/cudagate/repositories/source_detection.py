"""Detects whether a location is a conda channel or a pip index."""

import os
from collections.abc import Sequence

from cudagate.repositories.candidates import BuildSource
from cudagate.repositories.conda.index import NoChannelError, open_channels
from cudagate.repositories.pypi.index import PipIndex
from cudagate.util.errors import CannotCheckError
from cudagate.util.http import HttpError


def open_source(
    location: str, subdirs: Sequence[str], kind: str | None = None
) -> list[BuildSource]:
    """Open a channel or an index. `kind` is "conda", "pip", or None to detect it.

    A multichannel returns several sources.
    """
    is_url_or_path = "://" in location or os.path.isdir(location)
    if kind == "pip" or (not kind and is_url_or_path and location.rstrip("/").endswith("simple")):
        return [PipIndex(location)]
    channels = open_channels([location], subdirs)
    if kind or not is_url_or_path:
        return list(channels)
    try:
        channels[0].list_names()
    except NoChannelError as error:
        index = PipIndex(location)
        try:
            if index.list_names():
                return [index]
        except HttpError:
            raise
        except CannotCheckError:
            pass
        raise NoChannelError(
            error.cause, f"{error.fix}; for a pip index, pass --kind pip"
        ) from None
    return list(channels)
