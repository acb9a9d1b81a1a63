"""What the examples' readers make of files as people save them: the right values, or one line with the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from tests.examples.running import module

common, criteo, pictures, texts = map(module, ["common", "criteo", "pictures", "texts"])
UTF_8 = common.encoding("UTF8")


def assert_refused(message, read, *arguments):
    with pytest.raises(SystemExit, match=message) as stopped:
        read(*arguments)
    assert "\n" not in str(stopped.value)


def written(name, contents):
    Path(name).write_bytes(contents)
    return Path(name)


@pytest.mark.parametrize(
    ("saved_as", "named", "newline"),
    [
        ("utf-8", "utf-8", "\n"),
        ("utf-8-sig", "utf-8", "\r\n"),
        ("utf-16", "UTF-16", "\r\n"),
        ("cp1252", "windows-1252", "\r"),
    ],
)
def test_a_text_in_the_encoding_that_is_named(saved_as, named, newline):
    Path("text").write_text("très\nnaïf", encoding=saved_as, newline=newline)
    assert common.read_text(Path("text"), common.encoding(named)) == "très\nnaïf"


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("très naïf, café".encode()[:-1], r"unexpected end of data.*caf\\xc3"),
        ("très".encode() + b"\x92s", r"invalid start byte.*\\x92"),
        ("un café crème".encode("cp1252"), r"un caf\\xe9"),
        ("привет".encode("cp1251"), r"\\xef"),
        ("text".encode("utf-16"), r"\\xff"),
    ],
    ids=["cut", "stray byte", "cp1252", "cp1251", "utf-16"],
)
def test_a_text_in_another_encoding_is_refused(contents, cause):
    assert_refused(f"not UTF-8 text .*{cause}.*--encoding", common.read_text, written("text", contents))


def turn(role, content):
    return {"role": role, "content": content}


TEXTS = [f"un café\u2028{'crème ' * size}\nfin" for size in range(1, 4)]
SAMPLES = {
    "paragraphs.txt": [{"text": text} for text in TEXTS],
    "text.jsonl": [{"text": text} for text in TEXTS],
    "pairs.jsonl": [{"prompt": "say", "completion": text} for text in TEXTS],
    "chats.JSONL": [{"messages": [turn("user", "say"), turn("assistant", text)]} for text in TEXTS],
}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_samples_to_fine_tune_on(name, encoding, newline):
    lines = [json.dumps(sample | {"id": 1}, ensure_ascii=False) for sample in SAMPLES[name]]
    text = "\n \n\n".join(TEXTS) if name.endswith(".txt") else "\n".join(lines)
    Path(name).write_text(f"\n{text}\n\n", encoding=encoding, newline=newline)
    assert texts.read(Path(name), common.encoding(encoding)) == SAMPLES[name]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("table.csv", b"a,b", "must be a .txt file of paragraphs, or a .jsonl"),
        ("a.txt", b"", "at least 2 paragraphs.* has 0"),
        ("a.txt", b"one\ntwo", "with a blank line between them.* has 1"),
        ("a.txt", "café\n\nthé".encode("cp1252"), "not UTF-8 text"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3 of a.jsonl: it is not a whole JSON object"),
        ("a.jsonl", b'[{"text": "a"}]', "line 1 of a.jsonl: it is not a JSON object"),
        ("a.jsonl", b'{"question": "a"}', r"needs \"text\".* but has \['question'\]"),
        ("a.jsonl", b'{"text": null}', '"text" is empty'),
        ("a.jsonl", b'{"text": 5}', '"text" must be a string'),
        ("a.jsonl", b'{"messages": [{"from": "human"}]}', '"role" and "content"'),
        ("a.jsonl", json.dumps({"prompt": "a", "completion": [turn("user", "b")]}).encode(), "both be strings"),
        ("a.jsonl", b'{"text": "a"}\n{"prompt": "a", "completion": "b"}', 'line 2 .* the first has "text"'),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_samples_are_refused(name, contents, message):
    assert_refused(message, texts.read, written(name, contents), UTF_8)


LOG = "".join(
    "\t".join(fields) + "\n"
    for fields in [["1", "131", "", *["-1"] * 11, *["68fd1e64"] * 25, ""], ["0", "", *["7"] * 12, *["0000000a"] * 26]]
)
CLICKS = [(1, [131, 0, *[-1] * 11], [*[0x68FD1E64] * 25, None]), (0, [0, *[7] * 12], [10] * 26)]


def by_pandas(**options):
    table = pd.read_csv(io.StringIO(LOG), sep="\t", header=None)
    return table.to_csv(**{"sep": "\t", "header": False, "index": False} | options).encode()


LOGS = {
    "plain": LOG.encode(),
    "windows.txt": f"\n{LOG}\t\t\n".replace("\n", "\r\n").encode("utf-8-sig"),
    "pandas.tsv": by_pandas(),
    "quoted.tsv": by_pandas(quoting=csv.QUOTE_ALL),
    "DAY.GZ": gzip.compress(LOG.encode()),
    "day.bz2": bz2.compress(LOG.encode()),
    "day.xz": lzma.compress(LOG.encode()),
}


@pytest.mark.parametrize("name", LOGS)
def test_a_click_log(name):
    assert b"131.0" in LOGS["pandas.tsv"]
    assert criteo.read(written(name, LOGS[name]), UTF_8, 5) == CLICKS
    assert criteo.read(Path(name), UTF_8, 1) == CLICKS[:1]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("log", b"", "has no samples"),
        ("log", by_pandas(sep=","), "line 1 of log: it has 1 fields; .* with tabs"),
        ("log", by_pandas(index=True), "41 fields; .* no column of row numbers"),
        ("log", by_pandas(header=["label", *range(39)]), "its label is 'label'.* header"),
        # pandas numbers the columns, which makes a header that would pass for a sample.
        ("log", by_pandas(header=True), "line 1 of log: it numbers the columns"),
        ("log", LOG.replace("131", "1.310").encode(), "the count '1.310' is not a whole number"),
        ("log", LOG.replace("0000000a", "1.00E+64").encode(), r"line 2 of log: the id '1.00E\+64' is not hex"),
        ("log", LOG.encode("utf-16"), "not UTF-8 text"),
        ("log.gz", gzip.compress(LOG.encode())[:-12], "cannot read log.gz: Compressed file ended"),
        ("log.gz", LOG.encode(), "Not a gzipped file"),
        ("log.tar.gz", b"", "unpack"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_click_log_is_refused(name, contents, message):
    assert_refused(message, criteo.read, written(name, contents), UTF_8, 5)


INK = np.zeros((8, 8), bool)
INK[2:6, 1:4] = True


def drawn(ink, paper, dtype=np.uint8):
    where = INK[..., None] if isinstance(ink, tuple) else INK
    return Image.fromarray(np.where(where, ink, paper).astype(dtype))


def with_palette(ink, paper, colours):
    image = drawn(ink, paper)
    image.putpalette([level for colour in colours for level in colour])
    return image


def saved(name, image, **options):
    image.save(name, **options)
    return Path(name)


@pytest.mark.parametrize(
    ("name", "image", "options", "ink", "paper"),
    [
        ("grey.png", drawn(51, 204), {}, 0.2, 0.8),
        ("bits.png", Image.fromarray(INK), {}, 1, 0),
        ("dark ink.png", drawn((0, 0, 0, 255), (0, 0, 0, 0)), {}, 0, 1),
        ("faint ink.png", drawn((0, 51), (0, 0)), {}, 0.8, 1),
        ("light ink.png", drawn((255, 255, 255, 255), (255, 255, 255, 0)), {}, 1, 0),
        ("keyed.gif", with_palette(1, 0, [(0, 0, 0), (51, 51, 51)]), {"transparency": 0}, 0.2, 1),
        ("cmyk.tif", drawn(51, 204).convert("CMYK"), {}, 0.2, 0.8),
        ("float.tif", drawn(0.25, 0.75, np.float32), {}, 0.25, 0.75),
        ("deep.png", drawn(100, 200, np.uint16), {}, 100 / 65535, 200 / 65535),
        ("deep.pgm", drawn(13107, 52428, np.uint16), {}, 0.2, 0.8),
        ("big-endian.tif", drawn(13107, 52428, ">u2"), {}, 0.2, 0.8),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_image(name, image, options, ink, paper):
    expected = torch.tensor(np.where(INK, ink, paper), dtype=torch.float32).expand(3, 8, 8)
    torch.testing.assert_close(pictures.read_image(saved(name, image, **options), 8), expected)


def test_a_photo_is_turned_upright():
    tags = Image.Exif()
    tags[0x0112] = 6
    path = saved("turned.png", drawn(255, 0).transpose(Image.Transpose.ROTATE_90), exif=tags)
    assert torch.equal(pictures.read_image(path, 8)[0], torch.tensor(INK).float())


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (drawn(3, 250, np.float32), {}, "run from 3 to 250.*floats from 0 to 1"),
        (drawn(-1000, 400, np.int32), {}, "run from -1000 to 400"),
        (drawn(np.nan, 0, np.float32), {}, "nan"),
        (drawn(0, 9), {"save_all": True, "append_images": [drawn(9, 0)]}, "it has 2 frames"),
    ],
)
def test_an_ambiguous_image_is_refused(image, options, message):
    assert_refused(message, pictures.read_image, saved("image.tif", image, **options), 8)


@pytest.mark.parametrize(
    ("name", "mask"),
    [
        ("grey.png", drawn(1, 0)),
        ("bits.png", Image.fromarray(INK)),
        ("equally bright.png", drawn((255, 0, 0), (0, 130, 0))),
        ("ink.png", drawn((0, 0, 0, 255), (0, 0, 0, 0))),
        ("deep.png", drawn(300, 400, np.uint16)),
        ("float.tif", drawn(1, 0, np.float32)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mask_keeps_its_classes_apart(name, mask):
    codes = pictures.read_mask(saved(name, mask), 8)
    assert len(codes.unique()) == 2
    assert torch.equal(codes == codes[2, 1], torch.tensor(INK))


def test_masks_agree_whatever_their_palettes():
    red, black = (128, 0, 0), (0, 0, 0)
    masks = [drawn(red, black), with_palette(1, 0, [black, red]), with_palette(0, 1, [red, black])]
    first, *others = (pictures.read_mask(saved("mask.png", mask), 8) for mask in masks)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("name", "mask", "message"),
    [
        ("mask.jpg", drawn(255, 0), "export the masks as PNG"),
        ("mask.tif", drawn(0.5, 0, np.float32), "it holds 0.5, which is no class"),
        ("mask.png", with_palette(1, 0, [(0, 0, 0)] * 2), "several of its indices one colour"),
    ],
)
def test_an_ambiguous_mask_is_refused(name, mask, message):
    assert_refused(message, pictures.read_mask, saved(name, mask), 8)


def test_a_folder_is_read_at_any_depth_and_says_what_it_leaves_out(capsys):
    for name in ["a.PNG", "2024/may/b.jpg", "2024/c.heic", "2024/._b.jpg", ".thumbnails/a.png"]:
        Path("cats", name).parent.mkdir(parents=True, exist_ok=True)
        Path("cats", name).touch()
    assert pictures.images_in(Path("cats")) == [Path("cats/2024/may/b.jpg"), Path("cats/a.PNG")]
    assert capsys.readouterr().err.endswith(": 1 .heic\n")
