"""Paths as people write them."""

import os
import re
from pathlib import Path

PathLike = str | os.PathLike[str]

# `Path("gs://bucket")` has lost one slash already. A single letter is a drive on Windows.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")


def local_path(path: PathLike) -> Path:
    """`path` with `~` expanded. A URL is refused, since it would make a folder such as `gs:`."""
    text = os.fspath(path)
    if _URL.match(text):
        raise ValueError(
            f"{text} is a URL, but jaxcnn reads and writes only local files. Give a path on this "
            f"machine, or on a mounted bucket."
        )
    return Path(os.path.expanduser(text))
