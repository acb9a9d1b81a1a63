"""Reading folders of images."""

import collections
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import common
import numpy as np
import torch
from PIL import Image, ImageOps

LIGHT_GREY = 200
TRANSPARENT = -1


def files_in(folder: Path) -> Iterator[Path]:
    """At any depth, but none that is hidden."""
    for path in sorted(folder.iterdir()):
        if not path.name.startswith("."):
            yield from files_in(path) if path.is_dir() else [path]


def images_in(folder: Path) -> list[Path]:
    """At any depth. It says which other files it leaves out."""
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    with common.or_exit(f"read {folder}"):
        paths = list(files_in(folder))
    others = collections.Counter(path.suffix.lower() for path in paths if path.suffix.lower() not in suffixes)
    if others and common.rank() == 0:
        kinds = ", ".join(f"{count} {suffix or 'with no extension'}" for suffix, count in others.items())
        print(f"left out of {folder}, as files that Pillow does not read: {kinds}", file=sys.stderr)
    return [path for path in paths if path.suffix.lower() in suffixes]


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """Upright. Any failure, within the block too, ends the program with one line."""
    with common.or_exit(f"read {path}"), Image.open(path) as image:
        # The further frames of a camera's JPEG are previews and depth maps.
        if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
            raise ValueError(f"it has {image.n_frames} frames; save each as a file")
        ImageOps.exif_transpose(image, in_place=True)
        yield image


def is_deep_grey(image: Image.Image) -> bool:
    """Has more than 8 bits a pixel, which Pillow's conversions would clip instead of scaling."""
    return image.mode == "F" or image.mode.startswith("I")


def scaled(image: Image.Image) -> Image.Image:
    """Deep grey as floats from 0 to 1."""
    values = np.array(image, np.float32)
    # Pillow opens 16-bit PGM as it does signed and 32-bit TIFF, whose white could be any number.
    white = 65535 if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM") else 1
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(
            f"its values run from {values.min():g} to {values.max():g}, and it does not say which is white; "
            "save it with 8 or 16 unsigned bits, or as floats from 0 to 1"
        )
    return Image.fromarray(values / white)


def on_paper(image: Image.Image) -> Image.Image:
    """As RGB. What is transparent becomes white, or black if all that is drawn is light."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    ink = np.array(image.convert("L"))[np.array(image.getchannel("A")) > 0]
    paper = Image.new("RGBA", image.size, "black" if ink.size and ink.min() > LIGHT_GREY else "white")
    return Image.alpha_composite(paper, image).convert("RGB")


def read_image(path: Path, size: int) -> torch.Tensor:
    """The middle square as float [3, size, size], from 0 to 1."""
    with opened(path) as image:
        if is_deep_grey(image):
            return torch.tensor(np.array(ImageOps.fit(scaled(image), (size, size)))).clamp(0, 1).repeat(3, 1, 1)
        return torch.tensor(np.array(ImageOps.fit(on_paper(image), (size, size)))).permute(2, 0, 1) / 255


def colour_codes(mask: Image.Image) -> np.ndarray:
    """A number for each colour, which for a grey is its level. Indices would not do: each file has its own palette."""
    red, green, blue, alpha = np.array(mask.convert("RGBA"), np.int32).transpose(2, 0, 1)
    codes = np.where((red == green) & (green == blue), red, 1 << 24 | red << 16 | green << 8 | blue)
    codes = np.where(alpha < 128, TRANSPARENT, codes)
    if mask.mode == "P" and len(np.unique(codes)) < len(mask.getcolors()):
        raise ValueError("its palette gives several of its indices one colour; give each class a colour of its own")
    return codes


def read_mask(path: Path, size: int) -> torch.Tensor:
    """The middle square as int64 [size, size]: a number for each pixel's colour or grey level."""
    with opened(path) as mask:
        if mask.format in ("JPEG", "MPO"):
            raise ValueError("JPEG blurs a mask's few colours into many; export the masks as PNG")
        codes = np.array(mask) if is_deep_grey(mask) else colour_codes(mask)
        if (fractions := codes[codes % 1 != 0]).size:
            raise ValueError(f"it holds {fractions[0]:g}, which is no class; give each class a whole number")
        square = ImageOps.fit(Image.fromarray(codes.astype(np.int32)), (size, size), Image.Resampling.NEAREST)
        return torch.from_numpy(np.array(square, np.int64))


def width_over_height(path: Path) -> float:
    with opened(path) as image:
        return image.width / image.height
