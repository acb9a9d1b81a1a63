"""Fine-tunes a pretrained ResNet-18 on scikit-learn's handwritten digits, or on a folder of images.

Under torchrun it trains with DistributedDataParallel.
"""

import argparse
import sys
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

import common
import pictures
import torch
import torch.nn.functional as F
import training
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
SPLITS = ("train", "training", "val", "valid", "validation", "test", "testing")

# From row numbers to images with values from 0 to 1.
Reader = Callable[[Tensor], Tensor]


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend([nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


def resnet(depths: list[int], width: int, classes: int) -> nn.Sequential:
    """Its weights have the names that timm and torchvision give them."""
    parts = OrderedDict(
        conv1=nn.Conv2d(3, width, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(width),
        relu=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    for stage, depth in enumerate(depths, 1):
        inputs, width = width, width if stage == 1 else 2 * width
        parts[f"layer{stage}"] = nn.Sequential(Block(inputs, width), *(Block(width, width) for _ in range(depth - 1)))
    parts.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(width, classes))
    return nn.Sequential(parts)


def pretrained(name: str, classes: int) -> nn.Module:
    with common.or_exit(f"load {name}"):
        weights = load_file(name if name.endswith(".safetensors") else hf_hub_download(name, "model.safetensors"))
    with common.or_exit(f"use {name} as a ResNet-18 or ResNet-34"):
        first_convolutions = [key for key in weights if key.endswith(".conv1.weight")]
        depths = [sum(key.startswith(f"layer{stage}.") for key in first_convolutions) for stage in range(1, 5)]
        model = resnet([depth for depth in depths if depth], len(weights["conv1.weight"]), classes)
        model.load_state_dict(weights | model.fc.state_dict(prefix="fc."))
    return model


def digits(size: int) -> tuple[Reader, Tensor]:
    from sklearn.datasets import load_digits

    pixels, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    images = (pixels.float().view(-1, 1, 8, 8) / 16).expand(-1, 3, -1, -1)
    return lambda rows: F.interpolate(images[rows], size, mode="bilinear"), labels


def image_folder(root: Path, size: int) -> tuple[Reader, Tensor]:
    with common.or_exit(f"read {root}"):
        folders = sorted(path for path in root.iterdir() if path.is_dir() and not path.name.startswith("."))
    classes = {folder: paths for folder in folders if (paths := pictures.images_in(folder))}
    for folder, paths in classes.items():
        if folder.name.lower() in SPLITS and all(path.parent != folder for path in paths):
            sys.exit(f"{folder} holds folders of its own, as a split does, and is no class; pass it as --images")
    files = [path for paths in classes.values() for path in paths]
    if len(classes) < 2 or len(files) < 5:
        sys.exit(f"{root} has {len(files)} images in {len(classes)} subfolders; it needs 5 in 2, one for each class")
    common.say("classes: " + ", ".join(f"{folder.name} ({len(paths)})" for folder, paths in classes.items()))
    if loose := sum(path.is_file() and not path.name.startswith(".") for path in root.iterdir()):
        common.say(f"left out, as in no class's folder: {loose} of the files in {root}")
    labels = torch.tensor([label for label, paths in enumerate(classes.values()) for _ in paths])
    return lambda rows: torch.stack([pictures.read_image(files[row], size) for row in rows]), labels


def parse_arguments() -> argparse.Namespace:
    parser = common.parser_for(__doc__, steps=100, batch_size=32, rate=5e-4)
    parser.add_argument("--weights", default="timm/resnet18.a1_in1k", help="a hub name or a .safetensors file")
    parser.add_argument("--images", type=Path, help="a folder with a subfolder of images for each class")
    parser.add_argument("--size", type=common.positive, default=32, help="of an image's side; ImageNet's is 224")
    training.add_checkpoint_options(parser)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    common.join_ranks(args)
    read, labels = image_folder(args.images, args.size) if args.images else digits(args.size)
    seen, held_out = training.split_rows(len(labels))

    torch.manual_seed(args.seed)
    # Batch norm keeps its pretrained statistics, which a rank's few images would estimate badly.
    model = pretrained(args.weights, int(labels.max()) + 1).to(args.device).eval()
    runner = nn.parallel.DistributedDataParallel(model) if common.ranks() > 1 else model
    runner = torch.compile(runner) if args.compile else runner

    def images(rows: Tensor) -> Tensor:
        return ((read(rows) - IMAGENET_MEAN) / IMAGENET_STD).to(args.device)

    def loss_of(source: torch.Generator) -> Tensor:
        rows = common.own_share(training.draw(seen, args, source))
        return F.cross_entropy(runner(images(rows)), labels[rows].to(args.device))

    speed = training.train(model, loss_of, args)
    logits, truth = training.predict(lambda rows: model(images(rows)), held_out, args), labels[held_out]
    accuracy = (logits.argmax(1) == truth).float().mean()
    common.say(f"held-out loss {F.cross_entropy(logits, truth):.4f}, accuracy {accuracy:.4f} on {len(truth)} images")
    common.say_closing_line(args, speed, "images")


if __name__ == "__main__":
    main()
