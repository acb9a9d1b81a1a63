"""The examples' training loop, with checkpoints. Nothing in it is particular to the device."""

import argparse
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path

import common
import torch
from torch import Tensor, nn
from tqdm import tqdm


def add_checkpoint_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--checkpoint", type=common.output_file, help="a file to save to, and to resume from")
    parser.add_argument("--save-every", type=common.positive, default=100, help="steps between checkpoints")


def save(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> None:
    # An interrupted write must not cost the checkpoint before it.
    partial = path.with_name(path.name + ".partial")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, partial)
    partial.replace(path)


def resume(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    with common.or_exit(f"resume from {path}"):
        state = torch.load(path, map_location="cpu")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    common.say(f"resuming after step {state['step']}")
    return state["step"]


def train(
    model: nn.Module, loss_of: Callable[[torch.Generator], Tensor], args: argparse.Namespace, clip: bool = True
) -> float:
    """Returns samples a second. `loss_of` draws its batch from the generator, which is the same on all ranks."""
    # A table with sparse gradients is updated only in the rows that a batch touches.
    tables = dict.fromkeys(part.weight for part in model.modules() if getattr(part, "sparse", False))
    weights = [weight for weight in model.parameters() if weight.requires_grad and weight not in tables]
    optimizer = torch.optim.AdamW(weights, betas=(0.9, 0.95))
    optimizers = [optimizer, *(torch.optim.SparseAdam([table], betas=(0.9, 0.95)) for table in tables)]
    checkpoint = getattr(args, "checkpoint", None)
    first = resume(checkpoint, model, optimizer) if checkpoint and checkpoint.exists() else 0
    steps = range(first, args.steps)
    progress = tqdm(steps, "training", args.steps, unit="step", initial=first, disable=common.rank() > 0 or not steps)
    began = time.perf_counter()
    for step in progress:
        # The rate and the batch depend only on the step, so a resumed run goes on as the first would have.
        warm_up, decay = (step + 1) / min(20, args.steps / 4), 0.55 + 0.45 * math.cos(math.pi * step / args.steps)
        with common.autocast(args):
            loss = loss_of(torch.Generator().manual_seed(args.seed * 1_000_003 + step))
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(weights, 1.0)
        for one in optimizers:
            one.param_groups[0]["lr"] = args.learning_rate * min(warm_up, decay)
            one.step()
            one.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        if checkpoint and common.rank() == 0 and ((step + 1) % args.save_every == 0 or step + 1 == args.steps):
            save(checkpoint, model, optimizer, step + 1)
    return len(steps) * args.batch_size / (time.perf_counter() - began)


@torch.no_grad()
def predict(function: Callable[[Tensor], Tensor], rows: Tensor, args: argparse.Namespace) -> Tensor:
    """`function` of all `rows`, on the CPU. The last batch is filled up, so that one program serves all."""
    filled = torch.cat([rows, rows[:1].expand(-len(rows) % args.batch_size)])
    with common.autocast(args):
        return torch.cat([function(batch).float().cpu() for batch in filled.split(args.batch_size)])[: len(rows)]


def split_rows(count: int) -> tuple[Tensor, Tensor]:
    """Row numbers to train on, and a fifth that is held out."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return order[count // 5 :], order[: count // 5]


def draw(rows: Tensor, args: argparse.Namespace, source: torch.Generator) -> Tensor:
    return rows[torch.randint(len(rows), (args.batch_size,), generator=source)]


class Corpus:
    """A text's tokens, of which the last tenth is held out."""

    def __init__(self, tokens: list[int], args: argparse.Namespace) -> None:
        least = 10 * (args.context + 1)
        if len(tokens) < least:
            sys.exit(
                f"{args.text or 'the text'} has {len(tokens)} tokens; --context {args.context} needs at least {least}"
            )
        self.args = args
        self.training, self.held_out = torch.tensor(tokens).tensor_split([-(len(tokens) // 10)])

    def loss(self, logits_of: Callable[[Tensor], Tensor], source: torch.Generator, held_out: bool = False) -> Tensor:
        """Of predicting the next token, in this rank's share of a batch of random windows."""
        data, context = self.held_out if held_out else self.training, self.args.context
        starts = torch.randint(len(data) - context, (self.args.batch_size, 1), generator=source)
        batch = data[common.own_share(starts) + torch.arange(context + 1)].to(self.args.device)
        return nn.functional.cross_entropy(logits_of(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())

    @torch.no_grad()
    def held_out_loss(self, logits_of: Callable[[Tensor], Tensor], batches: int = 10) -> float:
        source = torch.Generator().manual_seed(0)
        with common.autocast(self.args):
            total = torch.tensor(sum(self.loss(logits_of, source, held_out=True).item() for _ in range(batches)))
        if common.ranks() > 1:
            total = total.to(self.args.device)
            torch.distributed.all_reduce(total)
        return total.item() / batches / common.ranks()
