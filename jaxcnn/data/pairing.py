"""A folder of images, and one of masks that are named like them."""

import collections
from collections.abc import Iterable
from pathlib import Path

from jaxcnn.data.classes import class_names, composed
from jaxcnn.data.collection import ImageFolder, collect
from jaxcnn.data.depth import Range
from jaxcnn.data.images import Size, image_reader
from jaxcnn.data.listing import existing_folder, pictures
from jaxcnn.data.masks import Colors, mask_reader
from jaxcnn.io.paths import PathLike

#: Files by the name that pairs them.
Named = dict[str, list[Path]]


def mask_folder(
    images: PathLike,
    masks: PathLike,
    size: Size,
    *,
    suffix: str = "",
    classes: Iterable[str | int] | None = None,
    colors: Colors | None = None,
    drawn_on: str | None = None,
    grey: bool = False,
    crop: bool = True,
    value_range: Range | None = None,
    page: int | None = None,
    check: bool = True,
) -> ImageFolder:
    """The pictures under `images`, each with the mask of the same stem under `masks` as its target.

    A mask is int32 `(height, width)`. It is cropped as its image is, and never interpolated. It
    keeps the values in its file: a palette's indices, or greys, a void label such as 255 included.

    Args:
        images: A folder, which may have subfolders.
        masks: Another. If stems repeat in subfolders, both must have the same subfolders.
        size: As in `image_folder`, like `grey`, `crop`, `value_range`, `page` and `check`.
        suffix: What ends each mask's stem, such as `"_mask"`.
        classes: The names of the values 0, 1, 2 and so on.
        colors: For masks whose colours tell the classes: each class's grey or `(red, green, blue)`
            in turn, or a dict from those to class numbers.
        drawn_on: Where an EXIF tag turns an image, and its mask fits either way: `"upright"` if
            the mask was drawn on what a viewer shows, or `"stored"`.
    """
    read = image_reader(size, grey=grey, crop=crop, value_range=value_range, page=page)
    read_mask = mask_reader(read, colors, drawn_on)
    names = () if classes is None else class_names(classes)
    pairs, unpaired = _pair(*_find(existing_folder(images), existing_folder(masks), suffix))
    files, targets = list(pairs), list(pairs.values())
    return collect(
        files, None, names, read, check, masks=targets, read_mask=read_mask, unpaired=unpaired
    )


def _find(image_root: Path, mask_root: Path, suffix: str) -> tuple[Named, Named]:
    images = list(pictures(image_root))
    masks = [path for path in pictures(mask_root) if path.stem.endswith(suffix)]
    # One folder may hold the other, or be the other.
    if mask_root.resolve().is_relative_to(image_root.resolve()):
        images = _without(images, masks)
    elif image_root.resolve().is_relative_to(mask_root.resolve()):
        masks = _without(masks, images)
    if not masks:
        raise ValueError(f"There are no masks named like *{suffix}.png in {mask_root}.")
    if not images:
        raise ValueError(f"There are no images in {image_root}, other than masks.")
    stems = {path.stem for path in images}
    stems_repeat = len({path.with_suffix("") for path in images}) > len(stems)

    def by_name(paths: list[Path], root: Path, ending: str) -> Named:
        named = collections.defaultdict(list)
        for path in paths:
            folder = path.parent.relative_to(root).as_posix() if stems_repeat else ""
            named[composed(f"{folder}/{path.stem.removesuffix(ending)}")].append(path)
        return dict(named)

    return by_name(images, image_root, ""), by_name(masks, mask_root, suffix)


def _without(paths: list[Path], others: list[Path]) -> list[Path]:
    taken = {path.resolve() for path in others}
    return [path for path in paths if path.resolve() not in taken]


def _pair(images: Named, masks: Named) -> tuple[dict[Path, Path], dict[Path, str]]:
    """The mask of each image that has exactly one, and what is wrong with the other files."""
    faults = {}
    for role, own, other, others in (
        ("image", images, "mask", masks),
        ("mask", masks, "image", images),
    ):
        for name, paths in own.items():
            for path in paths:
                if name not in others:
                    faults[path] = f"The {role} {path} has no {other} of the same stem."
                elif len(paths) > 1:
                    faults[path] = f"The {role} {path} is one of {len(paths)} with that stem."
    pairs = {paths[0]: masks[name][0] for name, paths in images.items() if name in masks}
    return {image: mask for image, mask in pairs.items() if image not in faults}, faults
