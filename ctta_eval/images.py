"""One file as pixels, or as a label map. What could be read in two ways is refused."""

import re

import numpy as np
from PIL import Image, ImageOps

from ctta_eval.streams import IGNORE

SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
DIM = 64  # of 255: a 16-bit file that stays within this may hold 8, 10, 12 or 14 bits


def decode(path: str) -> tuple[Image.Image, bool]:
    """The upright image, and whether the file has 16 bits a channel."""
    try:
        with Image.open(path) as image:
            if getattr(image, "is_animated", False) and image.format != "MPO":  # a phone's JPEG
                raise OSError("it holds several frames; save each as a file")
            deep = bool(re.search(r";16[BLN]", str(image.tile)))
            return ImageOps.exif_transpose(image), deep
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from error


def read_rgb(path: str) -> np.ndarray:
    """uint8 (H, W, 3)."""
    image, deep = decode(path)
    if image.mode[0] in "IF":  # Pillow would clip these to 255, not scale them
        values, white = np.asarray(image), 1 if image.mode == "F" else 2**16 - 1
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(
                f"{path} has values from {values.min()} to {values.max()}, not within 0 to "
                f"{white}, so its range is unknown; save it with 8 bits"
            )
        deep = white > 1 and bool(values.any())
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    pixels = np.asarray(image.convert("RGB"))
    if deep and pixels.max() <= DIM:
        raise ValueError(f"{path} uses few of its bits, so its range is unknown; save it with 8")
    blank = image.has_transparency_data and (pixels == pixels[0, 0]).all()
    if blank and np.ptp(np.asarray(image.convert("RGBA"))[..., 3]):
        raise ValueError(f"{path} is drawn in its alpha channel alone; save it on a background")
    return pixels


def read_map(path: str, classes: int) -> np.ndarray:
    """uint8 (H, W) class numbers, from grey levels or palette indices."""
    if path.lower().endswith((".jpg", ".jpeg", ".jfif")):
        raise ValueError(f"{path} is a JPEG, which alters labels; save label maps as PNG")
    image, _ = decode(path)
    values = np.asarray(image)
    if image.mode == "P":  # a PNG optimiser moves grey levels into a palette, in any order
        shown = np.asarray(image.convert("RGB"))
        greys = shown[shown != IGNORE]
        if (shown == shown[..., :1]).all() and greys.any() and greys.max() < classes:
            values = shown
    if values.ndim == 3:
        if image.mode != "LA" and (values[..., :3] != values[..., :1]).any():
            raise ValueError(f"{path} holds colours; a label map holds class numbers")
        values = values[..., 0]
    labels = values.astype(np.uint8)
    if (labels != values).any() or ((labels >= classes) & (labels != IGNORE)).any():
        raise ValueError(f"{path} has labels beyond the model's {classes} classes and {IGNORE}")
    return labels
