"""Finding the pictures in a folder, in sorted order."""

from collections.abc import Iterator
from pathlib import Path

from jaxcnn.data.classes import composed
from jaxcnn.io.paths import PathLike, local_path

#: Files with these endings are pictures. One that Pillow cannot decode is an error, not a skip.
EXTENSIONS = (
    *(".apng", ".avif", ".bmp", ".dib", ".gif", ".heic", ".heif", ".j2k", ".jfif", ".jp2", ".jpe"),
    *(".jpeg", ".jpg", ".jxl", ".mpo", ".pbm", ".pcx", ".pfm", ".pgm", ".png", ".pnm", ".ppm"),
    *(".qoi", ".tga", ".tif", ".tiff", ".webp"),
)
_SYSTEM_FOLDERS = frozenset(
    ["__macosx", "$recycle.bin", "system volume information", "@eadir", "lost+found", "__pycache__"]
)


def existing_folder(directory: PathLike) -> Path:
    root = local_path(directory)
    if not root.is_dir():
        raise FileNotFoundError(f"There is no folder {root}.")
    return root


def pictures(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        return  # A link back to a folder that is being read.
    for path in entries(folder):
        if path.is_dir():
            yield from pictures(path, (*above, real, real.parent))
        elif is_picture(path):
            yield path


def entries(folder: Path) -> list[Path]:
    visible = (
        p for p in folder.iterdir() if p.name[0] != "." and p.name.lower() not in _SYSTEM_FOLDERS
    )
    return sorted(visible, key=lambda path: composed(path.name))


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in EXTENSIONS and not path.is_dir()
