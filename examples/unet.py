"""Trains a UNet to tell discs from squares in noisy pictures, or on your images and masks, and saves its predictions.

With --denoise it runs a denoising step of a diffusers UNet instead.
"""

import argparse
import math
import sys
import time
from pathlib import Path

import common
import pictures
import torch
import torch.nn.functional as F
import training
from common import positive
from PIL import Image
from torch import Tensor, nn


def convolutions(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()),
        *(nn.Conv2d(outputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()),
    )


class UNet(nn.Module):
    def __init__(self, width: int, levels: int, classes: int) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(levels)]
        self.first = convolutions(3, width)
        self.down = nn.ModuleList(convolutions(narrow, 2 * narrow) for narrow in widths)
        self.up = nn.ModuleList(convolutions(3 * narrow, narrow) for narrow in reversed(widths))
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        x, skipped = self.first(images), []
        for block in self.down:
            skipped.append(x)
            x = block(F.max_pool2d(x, 2))
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skipped.pop()], dim=1))
        return self.head(x)


def shapes(count: int, size: int) -> tuple[Tensor, Tensor]:
    """Images with a disc (class 1) and a square (class 2). Colours are random, so only the outline tells which."""
    source = torch.Generator().manual_seed(0)

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(count, *shape, generator=source)

    axis = torch.linspace(0, 1, size)
    images, masks = uniform(0, 0.3, 3, 1, 1), torch.zeros(count, size, size, dtype=torch.int64)
    for label, distance in [(1, torch.hypot), (2, torch.maximum)]:
        across, down = ((line - uniform(0.15, 0.85, 1, 1)).abs() for line in (axis, axis[:, None]))
        inside = distance(across, down) < uniform(0.12, 0.22, 1, 1)
        images, masks = torch.where(inside[:, None], uniform(0.4, 1, 3, 1, 1), images), masks.masked_fill(inside, label)
    return (images + uniform(-0.15, 0.15, 3, size, size)).clamp(0, 1), masks


def images_by_name(folder: Path) -> dict[Path, Path]:
    """A name is the path within the folder, less its extension."""
    named: dict[Path, Path] = {}
    for path in pictures.images_in(folder):
        if (first := named.setdefault(path.relative_to(folder).with_suffix(""), path)) != path:
            sys.exit(f"{first} and {path} have the same name, by which masks are matched; rename or remove one")
    return named


def labelled_folder(root: Path, size: int) -> tuple[Tensor, Tensor]:
    images, masks = images_by_name(root / "images"), images_by_name(root / "masks")
    if len(images) < 5:
        sys.exit(f"{root / 'images'} has {len(images)} images; it needs at least 5")
    for name, path in images.items():
        if name not in masks:
            sys.exit(f"{path} has no mask of the same name in {root / 'masks'}")
        if not math.isclose(*map(pictures.width_over_height, (path, masks[name])), rel_tol=0.02):
            sys.exit(f"{path} and {masks[name]} differ in shape; turn or resize the mask to cover its image")
    colours, labels = torch.stack([pictures.read_mask(masks[name], size) for name in images]).unique(
        return_inverse=True
    )
    print(f"the masks have {len(colours)} colours, and each is a class")
    return torch.stack([pictures.read_image(path, size) for path in images.values()]), labels


def mean_iou(predicted: Tensor, truth: Tensor) -> float:
    pairs = [(predicted == label, truth == label) for label in truth.unique()]
    return torch.stack([(ours & theirs).sum() / (ours | theirs).sum() for ours, theirs in pairs]).mean().item()


def save_picture(path: Path, images: Tensor, truth: Tensor, predicted: Tensor, classes: int) -> None:
    """Three rows: the images, their masks and the predictions."""
    colours = 0.3 + 0.7 * torch.rand(classes, 3, generator=torch.Generator().manual_seed(1))
    colours[0] = 0
    rows = [images.permute(0, 2, 3, 1), colours[truth], colours[predicted]]
    grid = torch.cat([torch.cat(list(F.pad(row, (0, 0, 1, 1, 1, 1), value=1)), dim=1) for row in rows])
    picture, zoom = Image.fromarray((255 * grid).byte().numpy()), max(1, 96 // images.shape[-1])
    with common.or_exit(f"write {path}"):
        picture.resize((zoom * picture.width, zoom * picture.height), Image.Resampling.NEAREST).save(path)


def segment(args: argparse.Namespace) -> float:
    images, masks = labelled_folder(args.data, args.size) if args.data else shapes(args.samples, args.size)
    seen, held_out = training.split_rows(len(images))
    classes = int(masks.max()) + 1
    model = UNet(args.width, args.levels, classes).to(args.device)
    runner = torch.compile(model) if args.compile else model

    def loss_of(source: torch.Generator) -> Tensor:
        rows = training.draw(seen, args, source)
        return F.cross_entropy(runner(images[rows].to(args.device)), masks[rows].to(args.device))

    speed = training.train(model, loss_of, args)
    model.eval()
    logits = training.predict(lambda rows: model(images[rows].to(args.device)), held_out, args)
    predicted, truth = logits.argmax(1), masks[held_out]
    save_picture(args.picture, images[held_out[:8]], truth[:8], predicted[:8], classes)
    print(f"held-out loss {F.cross_entropy(logits, truth):.4f}, mean IoU {mean_iou(predicted, truth):.4f}")
    print(f"images, masks and predictions are in {args.picture}")
    return speed


@torch.no_grad()
def denoise(args: argparse.Namespace) -> float:
    from diffusers import DDIMScheduler, UNet2DModel

    if args.denoise == "random":
        blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2, "layers_per_block": 1}
        model = UNet2DModel(args.size, block_out_channels=[32, 64], **blocks)
    else:
        with common.or_exit(f"load {args.denoise}"):
            model = UNet2DModel.from_pretrained(args.denoise)
    clean = 2 * shapes(args.batch_size, args.size)[0][:, : model.config.in_channels] - 1
    clean, noise = clean.to(args.device), torch.randn(clean.shape).to(args.device)
    model.to(args.device).eval()
    runner = torch.compile(model) if args.compile else model
    scheduler = DDIMScheduler()
    scheduler.set_timesteps(10)
    timestep = scheduler.timesteps[-3]

    began = time.perf_counter()
    noisy = scheduler.add_noise(clean, noise, timestep)
    with common.autocast(args):
        predicted = runner(noisy, timestep.to(args.device)).sample.float()
    restored = scheduler.step(predicted, timestep, noisy).pred_original_sample
    after, before = torch.stack([F.mse_loss(restored, clean), F.mse_loss(noisy, clean)]).tolist()
    print(f"squared error {after:.4f} after one step from timestep {timestep} (before it {before:.4f})")
    return args.batch_size / (time.perf_counter() - began)


def parse_arguments() -> argparse.Namespace:
    parser = common.parser_for(__doc__, steps=300, batch_size=16, rate=1e-2)
    parser.add_argument("--data", type=Path, help="a folder with images/ and masks/, whose files have the same names")
    parser.add_argument("--samples", type=positive, default=1000, help="images to generate")
    parser.add_argument("--size", type=positive, default=32, help="of an image's side")
    parser.add_argument("--width", type=positive, default=8, help="channels at full resolution; the paper's is 64")
    parser.add_argument("--levels", type=positive, default=2, help="halvings of the resolution; the paper has 4")
    parser.add_argument("--picture", type=common.output_file, default="unet.png", help="where predictions are saved")
    parser.add_argument("--denoise", metavar="MODEL", help="a UNet2DModel's hub name or folder, or 'random'")
    args = parser.parse_args()
    if args.size % 2**args.levels:
        parser.error(f"--size {args.size} cannot be halved --levels {args.levels} times")
    if args.samples < 5:
        parser.error(f"--samples {args.samples} leaves none to hold out; give at least 5")
    if args.picture.suffix.lower() not in Image.registered_extensions():
        parser.error(f"--picture {args.picture} names no image format; end it in .png")
    return args


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(args.seed)
    common.say_closing_line(args, denoise(args) if args.denoise else segment(args), "images")


if __name__ == "__main__":
    main()
