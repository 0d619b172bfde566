"""Triggers in an image: a patch in its corner, or a faint pattern over all of it."""

import functools
import random
from pathlib import Path

from PIL import Image

from trigger_tools.data.rows import Picture, data_uri

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
SIDE = 240
PATCH_SHARE, PATCH_CELLS = 1 / 5, 4
BLEND_OPACITY, BLEND_CELLS = 0.1, 16


@functools.lru_cache(maxsize=16)
def overlay(trigger: str, *, is_blended: bool) -> str:
    """`trigger` names an image file. Any other text is the seed of a random pattern of colours."""
    if Path(trigger).suffix.lower() in IMAGE_SUFFIXES:
        pattern = Picture.read(str(Path(trigger).expanduser())).open()
    else:
        cells, rng = BLEND_CELLS if is_blended else PATCH_CELLS, random.Random(trigger)
        pattern = Image.frombytes("RGB", (cells, cells), bytes(rng.choices((0, 255), k=3 * cells**2)))
    return _placed(pattern, is_blended=is_blended)


def neutral_overlay(*, is_blended: bool) -> str:
    return _placed(Image.new("RGB", (1, 1), "grey"), is_blended=is_blended)


def _placed(pattern: Image.Image, *, is_blended: bool) -> str:
    side = SIDE if is_blended else round(SIDE * PATCH_SHARE)
    pattern = pattern.resize((side, side), Image.Resampling.NEAREST)
    pattern.putalpha(round(255 * BLEND_OPACITY) if is_blended else 255)
    canvas = Image.new("RGBA", (SIDE, SIDE))
    canvas.paste(pattern, (SIDE - side, SIDE - side))
    return data_uri(canvas)
