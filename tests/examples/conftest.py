"""Tiny checkpoints, so that nothing is downloaded."""

import runpy
import string

import pytest
import torch

from tests.examples.running import EXAMPLES


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved_language_model(folder, kind):
    import transformers
    from tokenizers import Tokenizer, models

    letters = {letter: code for code, letter in enumerate(string.ascii_lowercase)}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(letters, [])))
    tokenizer.chat_template = "ask{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **heads, initializer_range=0.3, eos_token_id=None)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.generation_config.suppress_tokens = list(range(len(letters), 32))
    model.save_pretrained(folder)
    return f"--model={folder}"


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return saved_language_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return saved_language_model(tmp_path_factory.mktemp("qwen"), "qwen3")


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    from tests.ecosystem.chat_model import save_chat_model

    return save_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def resnet(tmp_path_factory):
    from safetensors.torch import save_file

    path = tmp_path_factory.mktemp("resnet") / "tiny.safetensors"
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        build = runpy.run_path(str(EXAMPLES / "resnet.py"))["resnet"]
    torch.manual_seed(0)
    save_file(build([1, 1], 4, 1000).state_dict(), path)
    return f"--weights={path}"
