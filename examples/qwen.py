"""Trains a small Qwen3 on the bytes of a text, or fine-tunes a Qwen checkpoint, and then samples from it.

Under torchrun, FSDP2 shards the weights, gradients and optimizer state.
"""

import argparse
from pathlib import Path

import common
import torch
import training
from common import positive
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, Qwen3Config, Qwen3MoeConfig

HEAD_SIZE = 16


class Bytes:
    """The tokenizer of a model that is trained from scratch."""

    def encode(self, text: str, verbose: bool = False) -> list[int]:
        return list(text.encode(errors="replace"))

    def decode(self, tokens: list[int]) -> str:
        return bytes(tokens).decode(errors="replace")


def new_model(args: argparse.Namespace) -> PreTrainedModel:
    sizes = {
        "vocab_size": 256,
        "hidden_size": args.width,
        "intermediate_size": 3 * args.width,
        "num_hidden_layers": args.layers,
        "num_attention_heads": args.width // HEAD_SIZE,
        "num_key_value_heads": args.width // HEAD_SIZE // 2,
        "head_dim": HEAD_SIZE,
    }
    if not args.experts:
        return AutoModelForCausalLM.from_config(Qwen3Config(**sizes))
    experts = {"num_experts": args.experts, "num_experts_per_tok": min(2, args.experts), "norm_topk_prob": True}
    return AutoModelForCausalLM.from_config(Qwen3MoeConfig(**sizes, **experts, moe_intermediate_size=args.width))


def shard(model: PreTrainedModel, args: argparse.Namespace) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(args.device.type, (common.ranks(),))
    # Each part moves to the device as it is sharded, so the whole model is never on one.
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh, reshard_after_forward=True)


def parse_arguments() -> argparse.Namespace:
    parser = common.parser_for(__doc__, steps=300, batch_size=16, rate=4e-3)
    parser.add_argument("--model", help="a checkpoint, such as Qwen/Qwen3-0.6B; its default rate is 2e-5")
    parser.add_argument("--text", type=Path, help="a text file to learn from, instead of Python's documentation")
    common.add_encoding_option(parser)
    parser.add_argument("--context", type=positive, default=64, help="tokens in a window")
    parser.add_argument("--width", type=positive, default=96, help="features of a token in a new model")
    parser.add_argument("--layers", type=positive, default=2, help="blocks of a new model")
    parser.add_argument("--experts", type=positive, help="make the new model a mixture of this many experts")
    parser.add_argument("--prompt", default="The value of ", help="the start of the sample")
    parser.add_argument("--sample", type=positive, default=48, help="tokens to generate")
    parser.add_argument("--temperature", type=common.amount, default=0.7, help="0 takes the likeliest token")
    if parser.parse_args().model:
        parser.set_defaults(learning_rate=2e-5)
    args = parser.parse_args()
    if args.width % (2 * HEAD_SIZE):
        parser.error(f"--width {args.width} must be a multiple of {2 * HEAD_SIZE}")
    if not args.prompt.strip():
        parser.error("--prompt is empty")
    return args


def main() -> None:
    args = parse_arguments()
    common.join_ranks(args)
    text = common.read_text(args.text, args.encoding)
    torch.manual_seed(args.seed)
    if args.model:
        with common.or_exit(f"load {args.model}"):
            model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
            tokenizer = AutoTokenizer.from_pretrained(args.model)
    else:
        model, tokenizer = new_model(args), Bytes()
    corpus = training.Corpus(tokenizer.encode(text, verbose=False), args)
    if common.ranks() > 1:
        shard(model, args)
    else:
        model.to(args.device)

    def logits_of(tokens: torch.Tensor) -> torch.Tensor:
        return model(tokens, use_cache=False).logits

    runner = torch.compile(logits_of) if args.compile else logits_of
    before = corpus.held_out_loss(logits_of)
    speed = training.train(model.train(), lambda source: corpus.loss(runner, source), args)
    model.eval()
    after = corpus.held_out_loss(logits_of)

    prompt = torch.tensor([tokenizer.encode(args.prompt)], device=args.device)
    choice = {"do_sample": True, "temperature": args.temperature} if args.temperature else {"do_sample": False}
    # Each token needs the shards of all ranks, so none may stop early.
    length = {"min_new_tokens": args.sample, "max_new_tokens": args.sample}
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), **choice, **length)
    common.say(tokenizer.decode(tokens[0].tolist()))
    common.say(f"\nheld-out loss {after:.4f} (before training {before:.4f})")
    common.say_closing_line(args, speed * args.context, "tokens")


if __name__ == "__main__":
    main()
