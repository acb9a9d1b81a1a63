"""A tiny language model, so that nothing is downloaded."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def save_chat_model(folder, layers=1):
    """A Llama whose tokens are bytes, and which has a chat template."""
    tokens = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    of_bytes = Tokenizer(models.BPE({token: code for code, token in enumerate(tokens)}, []))
    of_bytes.pre_tokenizer, of_bytes.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=of_bytes, eos_token="<end>", pad_token="<end>")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}{{ 'a:' if add_generation_prompt }}"
    )
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(tokens), "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    special = {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": 0}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, **heads, **special, initializer_range=0.2)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)
