"""Fine-tunes a language model with TRL's SFTTrainer and LoRA, then reloads the adapter and generates.

If it is stopped or killed, run the same command again: it resumes from the last checkpoint that was saved whole.
"""

import argparse
import contextlib
import hashlib
import json
import os
import sys
from pathlib import Path

import common
import texts
import torch
from common import positive
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase, TrainerState
from trl import SFTConfig, SFTTrainer

MOST_HELD_OUT = 200


def parse_arguments() -> argparse.Namespace:
    parser = common.parser_for(__doc__, steps=20, batch_size=4, rate=2e-3)
    parser.set_defaults(dtype="bfloat16")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--data", type=Path, help="a .txt or .jsonl file, instead of generated orders")
    common.add_encoding_option(parser)
    parser.add_argument("--output", type=Path, default="finetuned", help="a folder to save to, and to resume from")
    parser.add_argument("--save-every", type=positive, default=10, help="steps between evaluations and checkpoints")
    parser.add_argument("--max-length", type=positive, default=1024, help="tokens that are kept of a sample")
    parser.add_argument("--prompt", help="what to generate from, instead of the start of a held-out sample")
    parser.add_argument("--tokens", type=positive, default=32, help="the most to generate")
    args = parser.parse_args()
    if args.steps == 0:
        parser.error("--steps must be at least 1")
    if args.prompt is not None and not args.prompt.strip():
        parser.error("--prompt is empty")
    return args


def state_of(checkpoint: Path) -> TrainerState:
    return TrainerState.load_from_json(checkpoint / "trainer_state.json")


def last_whole_checkpoint(output: Path) -> Path | None:
    """Trainer would take the newest, even one whose saving was cut short. It writes its own state last."""
    whole = {}
    for checkpoint in output.glob("checkpoint-*"):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, json.JSONDecodeError):
            whole[state_of(checkpoint).global_step] = checkpoint
    return whole[max(whole)] if whole else None


def claim_output(args: argparse.Namespace, samples: list[texts.Sample], resuming: bool) -> None:
    """Notes which job the folder holds, since Trainer would resume from the checkpoints of any other."""
    job = {name: getattr(args, name) for name in ("model", "batch_size", "learning_rate", "max_length", "seed")}
    job["data"] = hashlib.sha256(json.dumps(samples).encode()).hexdigest()
    note = args.output / "job.json"
    with common.or_exit(f"use {args.output}"):
        if not resuming:
            args.output.mkdir(parents=True, exist_ok=True)
            note.write_text(json.dumps(job))
            return
        earlier = json.loads(note.read_text()) if note.exists() else {}
        if changed := [f"--{name.replace('_', '-')}" for name in job if job[name] != earlier.get(name)]:
            raise ValueError(f"its checkpoints were made with another {', '.join(changed)}; name a new --output")


def train(
    args: argparse.Namespace, data: dict[str, Dataset], tokenizer: PreTrainedTokenizerBase, checkpoint: Path | None
) -> float:
    """Returns samples a second."""
    config = SFTConfig(
        str(args.output),
        use_cpu=args.device.type == "cpu",
        bf16=args.dtype == "bfloat16",
        torch_compile=args.compile,
        max_steps=args.steps,
        per_device_train_batch_size=len(common.own_share(torch.arange(args.batch_size))),
        per_device_eval_batch_size=args.batch_size,
        learning_rate=args.learning_rate,
        max_length=args.max_length,
        seed=args.seed,
        eval_on_start=checkpoint is None,
        eval_strategy="steps",
        eval_steps=args.save_every,
        save_steps=args.save_every,
        save_total_limit=2,
    )
    with common.or_exit(f"set up the training of {args.model}"):
        trainer = SFTTrainer(
            args.model,
            config,
            train_dataset=data["train"],
            eval_dataset=data["test"],
            processing_class=tokenizer,
            peft_config=LoraConfig(task_type="CAUSAL_LM"),
        )
    if not (len(trainer.train_dataset) and len(trainer.eval_dataset)):
        sys.exit(f"the prompts alone fill --max-length {args.max_length}, which leaves nothing to learn; raise it")
    first = state_of(checkpoint).global_step if checkpoint else 0
    if checkpoint:
        common.say(f"resuming after step {first}")
    seconds = trainer.train(checkpoint and str(checkpoint)).metrics["train_runtime"]
    return (args.steps - first) * args.batch_size / seconds


def generate(args: argparse.Namespace, tokenizer: PreTrainedTokenizerBase, adapter: Path, sample: texts.Sample) -> None:
    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, device_map=args.device)
    model = PeftModel.from_pretrained(base, adapter, torch_device=str(args.device))
    prompt = texts.opening(sample)
    if isinstance(prompt, str):
        shown = args.prompt or prompt
        inputs = tokenizer(shown, return_tensors="pt")
    else:
        prompt = [{"role": "user", "content": args.prompt}] if args.prompt else prompt
        shown = prompt[-1]["content"]
        inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
    with common.autocast(args):
        tokens = model.generate(**inputs.to(args.device), max_new_tokens=args.tokens, do_sample=False)
    answer = tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :].tolist(), skip_special_tokens=True)
    common.say(f"prompt: {shown}\nanswer: {answer}")


def main() -> None:
    args = parse_arguments()
    if args.device.type == "tpu" and not torch.tpu.is_available():
        # Trainer takes the best device that is available, and with no chip this one is only if it is asked for.
        os.environ["TORCH_TPU_PLATFORM"] = "cpu"
    common.join_ranks(args)
    samples = texts.read(args.data, args.encoding) if args.data else texts.orders()
    data = Dataset.from_list(samples).train_test_split(min(max(len(samples) // 10, 1), MOST_HELD_OUT), seed=0)
    with common.or_exit(f"load {args.model}"):
        tokenizer = AutoTokenizer.from_pretrained(args.model)
    if not isinstance(texts.opening(samples[0]), str) and not tokenizer.chat_template:
        sys.exit(f"{args.model} has no chat template, which messages need; pass --data with plain texts")

    checkpoint = last_whole_checkpoint(args.output)
    claim_output(args, samples, resuming=checkpoint is not None)
    is_done = checkpoint is not None and state_of(checkpoint).global_step >= args.steps
    speed = 0.0 if is_done else train(args, data, tokenizer, checkpoint)

    adapter = last_whole_checkpoint(args.output)
    generate(args, tokenizer, adapter, data["test"][0])
    losses = [entry["eval_loss"] for entry in state_of(adapter).log_history if "eval_loss" in entry]
    common.say(f"held-out loss {losses[-1]:.4f} (before training {losses[0]:.4f}); the adapter is in {adapter}")
    common.say_closing_line(args, speed, "samples")


if __name__ == "__main__":
    main()
