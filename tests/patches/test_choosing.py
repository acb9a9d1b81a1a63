"""Libraries that choose a device take this one where it is available, and only there."""

import pytest
import torch

from tests.support import run_python

TPU, CPU = torch.device("tpu:0"), torch.device("cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from tests.ecosystem.chat_model import save_chat_model

    return save_chat_model(tmp_path_factory.mktemp("model"), layers=2)


@pytest.fixture(params=[TPU, CPU], ids=["available", "no chip"])
def default(request, monkeypatch):
    """The device that a library should choose."""
    monkeypatch.delenv("TORCH_TPU_PLATFORM", raising=False)
    if request.param == TPU:
        monkeypatch.setenv("TORCH_TPU_PLATFORM", "cpu")
    return request.param


def placed(model, **options):
    from transformers import pipeline

    made = pipeline("feature-extraction", model, **options)
    assert made.device.type == made.model.device.type
    return made.model.device


def test_a_pipeline(folder, default):
    assert placed(folder) == placed(folder, device=0) == default
    assert placed(folder, device=-1) == placed(folder, device="cpu") == placed(folder, device_map="cpu") == CPU
    assert placed(folder, device="tpu") == TPU


def test_a_pipeline_leaves_a_model_on_the_device(folder, default):
    from transformers import AutoModel

    assert placed(AutoModel.from_pretrained(folder).to("tpu"), tokenizer=folder) == TPU


def test_a_pipeline_feeds_the_first_device_of_a_map(folder, monkeypatch):
    from transformers import AutoModel

    monkeypatch.setenv("TORCH_TPU_PLATFORM", "cpu")
    model = AutoModel.from_pretrained(folder).to("tpu")
    model.hf_device_map = {"embed_tokens": 0, "layers": 0, "norm": 0}
    assert placed(model, tokenizer=folder) == TPU


def test_sentence_transformers(folder, default):
    from sentence_transformers import SentenceTransformer, SparseEncoder, util

    assert util.get_device_name() == default.type
    assert SentenceTransformer(folder).device == default
    assert SentenceTransformer(folder, device="cpu").device == CPU
    assert SparseEncoder(modules=list(SentenceTransformer(folder, device="cpu"))).device == CPU


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_lightnings_trainer(package, default):
    make = __import__(package).Trainer
    assert make(devices=1).strategy.root_device == default
    assert make(accelerator="cpu").strategy.root_device == CPU
    assert make(accelerator="tpu", devices=1).strategy.root_device == TPU


@pytest.mark.parametrize("package", ["lightning", "lightning_fabric"])
def test_fabric(package, default):
    make = __import__(package).Fabric
    assert make(devices=1).device == default
    assert make(accelerator="cpu").device == CPU
    assert make(accelerator="tpu", devices=1).to_device(torch.ones(2)).device == TPU


@pytest.mark.ecosystem
@pytest.mark.parametrize(
    "code",
    [
        "from transformers import pipeline; print(pipeline('feature-extraction', FOLDER).device)",
        "from sentence_transformers import SentenceTransformer; print(SentenceTransformer(FOLDER).device)",
        "from lightning import Fabric; print(Fabric().device)",
        "from pytorch_lightning import Trainer; print(Trainer().strategy.root_device)",
    ],
    ids=lambda code: code.split()[1],
)
def test_a_library_that_itself_imports_torch(folder, code):
    assert run_python(code.replace("FOLDER", repr(folder)), TORCH_TPU_PLATFORM="cpu").stdout == "tpu:0\n"
