"""Streams an answer from a pretrained Llama, after fine-tuning it with LoRA if asked.

Under torchrun the ranks split every matrix between them.
"""

import argparse
import math
import sys
import time
from pathlib import Path

import common
import torch
import torch.nn.functional as F
import training
from common import positive
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase, TextStreamer


def fine_tune(model: PreTrainedModel, corpus: training.Corpus, args: argparse.Namespace) -> PreTrainedModel:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=args.lora, lora_alpha=2 * args.lora, target_modules=["q_proj", "v_proj"])
    adapted = get_peft_model(model, config).to(args.device)

    def logits_of(tokens: torch.Tensor) -> torch.Tensor:
        return adapted(tokens, use_cache=False).logits

    runner = torch.compile(logits_of) if args.compile else logits_of
    before = corpus.held_out_loss(logits_of, batches=4)
    training.train(adapted.train(), lambda source: corpus.loss(runner, source), args)
    adapted.eval()
    print(f"held-out loss {corpus.held_out_loss(logits_of, batches=4):.4f} (before fine-tuning {before:.4f})")
    if args.save_adapter:
        adapted.save_pretrained(args.save_adapter)
    return adapted.merge_and_unload()


def split_between_ranks(model: PreTrainedModel, args: argparse.Namespace) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    if (heads := model.config.num_key_value_heads) % common.ranks():
        sys.exit(f"{args.model} has {heads} key heads; start a number of ranks that divides it, not {common.ranks()}")
    mesh = init_device_mesh(args.device.type, (common.ranks(),))
    columns = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"]
    plan = {name: ColwiseParallel() for name in columns}
    plan |= {name: RowwiseParallel() for name in ["self_attn.o_proj", "mlp.down_proj"]}
    # A layer at a time, so that the whole model is never on one device. Every rank has loaded the same weights.
    for layer in model.model.layers:
        parallelize_module(layer.to(args.device), mesh, plan, src_data_rank=None)


def quantize(model: PreTrainedModel, corpus: training.Corpus, kind: str) -> None:
    """Stores the decoder's matrices in 8 or 4 bits, and says what that saves and costs."""
    from torchao.quantization import Int4WeightOnlyConfig, Int8WeightOnlyConfig, quantize_

    def report(name: str) -> None:
        loss = corpus.held_out_loss(lambda tokens: model(tokens, use_cache=False).logits.float(), batches=4)
        torch.tpu.synchronize()
        print(f"{name}: {torch.tpu.memory_allocated():,} bytes on the device, held-out perplexity {math.exp(loss):.2f}")

    report("bfloat16")
    quantize_(model.model, Int8WeightOnlyConfig() if kind == "int8" else Int4WeightOnlyConfig(group_size=32))
    report(kind)


def encode(tokenizer: PreTrainedTokenizerBase, prompt: str) -> dict[str, torch.Tensor]:
    if tokenizer.chat_template is None:
        return dict(tokenizer(prompt, return_tensors="pt", return_token_type_ids=False))
    chat = [{"role": "user", "content": prompt}]
    return dict(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True))


def parse_arguments() -> argparse.Namespace:
    parser = common.parser_for(__doc__, steps=20, batch_size=2, rate=1e-3)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--prompt", default="Why is the sky blue?", help="a question, or for a base model a start")
    parser.add_argument("--tokens", type=positive, default=64, help="the most to generate")
    parser.add_argument("--lora", type=positive, metavar="RANK", help="first fine-tune adapters of this rank")
    parser.add_argument("--text", type=Path, help="a text file to fine-tune on, instead of Python's documentation")
    common.add_encoding_option(parser)
    parser.add_argument("--context", type=positive, default=64, help="tokens in a window of that text")
    parser.add_argument("--save-adapter", type=Path, metavar="FOLDER", help="where to save the adapters")
    parser.add_argument("--quantize", choices=["int8", "int4"], help="narrow the weights, from bfloat16, with torchao")
    args = parser.parse_args()
    if args.quantize and args.device.type != "tpu":
        parser.error(f"--quantize is for the tpu device, not {args.device}")
    if not args.prompt.strip():
        parser.error("--prompt is empty")
    if (args.save_adapter or (args.text and not args.quantize)) and not args.lora:
        parser.error("--text and --save-adapter are for fine-tuning; add --lora 8")
    return args


def main() -> None:
    args = parse_arguments()
    common.join_ranks(args)
    if (args.lora or args.quantize) and common.ranks() > 1:
        sys.exit("--lora and --quantize run on one device; start them without torchrun")
    text = common.read_text(args.text, args.encoding)
    if args.save_adapter:
        with common.or_exit(f"create {args.save_adapter}"):
            args.save_adapter.mkdir(parents=True, exist_ok=True)
    with common.or_exit(f"load {args.model}"):
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
        tokenizer = AutoTokenizer.from_pretrained(args.model)

    torch.manual_seed(args.seed)
    if args.lora:
        model = fine_tune(model, training.Corpus(tokenizer.encode(text, verbose=False), args), args)
    if common.ranks() > 1:
        split_between_ranks(model, args)
    model.to(args.device, torch.bfloat16 if args.quantize else None)
    if args.quantize:
        quantize(model, training.Corpus(tokenizer.encode(text, verbose=False), args), args.quantize)

    inputs = {name: value.to(args.device) for name, value in encode(tokenizer, args.prompt).items()}
    began = time.perf_counter()
    output = model.generate(
        **inputs,
        max_new_tokens=args.tokens,
        do_sample=False,
        # With a static cache, generate() calls torch.compile itself.
        cache_implementation="static" if args.compile else None,
        streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if common.rank() == 0 else None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    count, seconds = len(output.logits), time.perf_counter() - began
    perplexity = F.cross_entropy(torch.cat(output.logits), output.sequences[0, -count:]).exp().item()
    common.say(f"\nperplexity {perplexity:.4f} over the answer's {count} tokens")
    common.say_closing_line(args, count / seconds, "tokens")


if __name__ == "__main__":
    main()
