"""The examples on a user's files. Reading them is the host's work, so these run on the CPU."""

import functools
import gzip
from pathlib import Path

import pytest
from PIL import Image

from tests.examples import running
from tests.examples.running import figure


def run(name, *arguments):
    return running.run(name, "--device=cpu", *arguments)


def criteo_line(number):
    """The first id tells the label."""
    return "\t".join([str(number % 2), "-1", "", *["7"] * 11, f"{number % 2:08x}", "", *["68fd1e64"] * 24])


def save_image(path, colour, mode="RGB"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (12, 9), colour).convert(mode).save(path)


def test_a_text_in_another_encoding():
    outputs = set()
    for encoding in ("utf-8", "shift_jis"):
        Path("text").write_text("ちゃとコーヒー\n" * 30, encoding=encoding)
        outputs.add(run("mingpt", "--text=text", f"--encoding={encoding}").rpartition("guessing")[0])
    assert len(outputs) == 1


def test_a_criteo_file():
    text = "".join(criteo_line(number) + "\n" for number in range(100))
    Path("day.gz").write_bytes(gzip.compress(text.encode("utf-16")))
    assert figure("AUC", run("dlrm", "--criteo=day.gz", "--encoding=utf-16", "--steps=30")) == 1


def test_an_image_folder(resnet):
    for number in range(10):
        save_image(f"photos/dark/{number % 2}/{number}.JPG", "black", "L")
        save_image(f"photos/red/{number}.png", "red", "RGBA")
    Path("photos/red/._0.png").write_text("left by macOS")
    Path("photos/red/notes.txt").touch()
    save_image("photos/unsorted.png", "red")
    output = run("resnet", resnet, "--images=photos", "--steps=30")
    assert output.startswith("classes: dark (10), red (10)\nleft out, as in no class's folder: 1 of")
    assert "accuracy 1.0000 on 4 images" in output
    Path("photos/red/0.png").write_text("damaged")
    with pytest.raises(SystemExit, match=r"cannot read photos/red/0\.png"):
        run("resnet", resnet, "--images=photos", "--steps=30")


def test_splits_are_not_taken_for_classes(resnet):
    for split in ("train", "val"):
        for number in range(6):
            save_image(f"photos/{split}/{number % 2}/{number}.png", "red")
    with pytest.raises(SystemExit, match=r"photos/train holds folders of its own.* pass it as --images"):
        run("resnet", resnet, "--images=photos")


def test_images_with_masks():
    for number in range(10):
        save_image(f"data/images/{number}.jpg", ["black", "red"][number % 2])
        save_image(f"data/masks/{number}.png", ["black", "white"][number % 2], "L")
    segment = functools.partial(run, "unet", "--data=data", "--steps=80", "--batch-size=16")
    output = segment()
    assert output.startswith("the masks have 2 colours")
    assert figure("IoU", output) > 0.9
    Image.new("L", (9, 12)).save("data/masks/3.png")
    with pytest.raises(SystemExit, match=r"3\.png differ in shape"):
        segment()
    save_image("data/masks/3.bmp", "white")
    with pytest.raises(SystemExit, match=r"3\.png have the same name"):
        segment()
    Path("data/masks/3.bmp").unlink()
    Path("data/masks/3.png").unlink()
    with pytest.raises(SystemExit, match=r"3\.jpg has no mask"):
        segment()


@pytest.mark.parametrize(
    ("command", "contents", "message"),
    [
        ("mingpt --text=absent", "", "cannot read absent: No such file"),
        ("mingpt --text=file", "brief", "has 5 tokens; --context 16 needs at least 170"),
        ("mingpt --checkpoint=file", "no checkpoint", "cannot resume from file"),
        ("llama --model=./absent", "", "cannot load ./absent"),
        ("qwen --model=.", "", "cannot load ."),
        ("resnet --weights=absent.safetensors", "", "cannot load absent.safetensors: No such file"),
        ("resnet --images=.", "", "has 0 images in 0 subfolders"),
        ("dlrm --criteo=file", criteo_line(0) + "\n1,2,3", "line 2 of file: it has 1 fields"),
        ("unet --data=absent", "", "cannot read absent/images: No such file"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_input_is_one_line(command, contents, message):
    Path("file").write_text(contents)
    with pytest.raises(SystemExit, match=message) as stopped:
        run(*command.split())
    assert "\n" not in str(stopped.value)
    assert Path("file").read_text() == contents
