"""Trains a DLRM recommender, with ragged embedding bags, on generated clicks or on a Criteo file.

Under torchrun each rank holds some of the tables, and the dense layers train with DistributedDataParallel.
"""

import argparse
import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

import common
import criteo
import torch
import torch.distributed as dist
import torch.nn.functional as F
import training
from common import positive
from criteo import COUNTS
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

NO_ID = -1


class Clicks(NamedTuple):
    labels: Tensor  # [sample]
    dense: Tensor  # [sample, count]
    ids: Tensor  # [sample, table, slot], with NO_ID in the slots that a bag leaves empty


def generated_clicks(args: argparse.Namespace) -> Clicks:
    """Each id has a hidden appeal. A click depends on their sum, on the product of two bags' and on one count."""
    source = torch.Generator().manual_seed(0)
    dense = torch.randn(args.samples, COUNTS, generator=source)
    ids = torch.randint(args.rows, (args.samples, args.tables, 4), generator=source)
    is_filled = torch.rand(ids.shape, generator=source) < 0.5
    appeal = torch.randn(args.tables, args.rows, generator=source)
    bags = (appeal[torch.arange(args.tables)[:, None], ids] * is_filled).sum(-1)
    odds = 1.5 * bags.sum(-1) / args.tables**0.5 + 0.5 * bags[:, 0] * bags[:, -1] + dense[:, 0]
    return Clicks(torch.bernoulli(odds.sigmoid(), generator=source), dense, ids.where(is_filled, NO_ID))


def criteo_clicks(args: argparse.Namespace) -> Clicks:
    labels, counts, ids = zip(*criteo.read(args.criteo, args.encoding, args.samples), strict=True)
    rows = [[NO_ID if id_ is None else id_ % args.rows for id_ in sample] for sample in ids]
    dense = torch.tensor(counts, dtype=torch.float32).clamp(min=0).log1p()
    return Clicks(torch.tensor(labels, dtype=torch.float32), dense, torch.tensor(rows)[..., None])


class Exchange(torch.autograd.Function):
    """Sends the i-th part of a tensor to rank i."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor) -> Tensor:
        received = parts.new_empty(parts.shape)
        dist.all_to_all_single(received, parts.contiguous())
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # The batch's loss is the mean of the ranks'.
        return Exchange.apply(gradient / common.ranks())


class Tables(nn.Module):
    """This rank's tables, end to end in one EmbeddingBag. If they do not divide evenly, the last are spares."""

    def __init__(self, count: int, rows: int, width: int, seed: int) -> None:
        super().__init__()
        self.count, self.rows, self.each = count, rows, math.ceil(count / common.ranks())
        self.own = torch.arange(self.each) + common.rank() * self.each
        sources = [torch.Generator().manual_seed(seed + table) for table in self.own.tolist()]
        weights = torch.cat([0.05 * torch.randn(rows, width, generator=source) for source in sources])
        self.bags = nn.EmbeddingBag.from_pretrained(weights, freeze=False, mode="sum", sparse=True)

    def forward(self, ids: Tensor) -> Tensor:
        """From the whole batch's ids, on the host, to [sample, table, width] for this rank's share of the batch."""
        ids = ids[:, self.own.clamp(max=self.count - 1)]
        is_filled = ids != NO_ID
        indices = (ids + self.rows * torch.arange(self.each)[:, None])[is_filled]
        lengths = is_filled.sum(-1).flatten()
        device = self.bags.weight.device
        pooled = self.bags(indices.to(device), (lengths.cumsum(0) - lengths).to(device))
        pooled = pooled.view(common.ranks(), -1, self.each, pooled.shape[-1])
        if common.ranks() > 1:
            pooled = Exchange.apply(pooled)
        return pooled.transpose(0, 1).flatten(1, 2)[:, : self.count]


class Scorer(nn.Module):
    def __init__(self, tables: int, width: int) -> None:
        super().__init__()
        self.register_buffer("pairs", torch.tril_indices(tables + 1, tables + 1, -1))
        self.bottom = nn.Sequential(nn.Linear(COUNTS, 4 * width), nn.ReLU(), nn.Linear(4 * width, width))
        features = width + self.pairs.shape[1]
        self.top = nn.Sequential(nn.Linear(features, 4 * width), nn.ReLU(), nn.Linear(4 * width, 1))

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        summary = self.bottom(dense)
        vectors = torch.cat([summary[:, None], pooled], dim=1)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([summary, products], dim=1)).squeeze(1)


def parse_arguments() -> argparse.Namespace:
    parser = common.parser_for(__doc__, steps=1000, batch_size=512, rate=5e-3)
    parser.add_argument("--criteo", type=Path, help="a tab-separated click log, plain or compressed")
    common.add_encoding_option(parser)
    parser.add_argument("--samples", type=positive, default=200_000, help="to generate, or the most to read")
    parser.add_argument("--tables", type=positive, default=8, help="of generated clicks; Criteo has 26")
    parser.add_argument("--rows", type=positive, default=500, help="in a table; Criteo's ids are hashed to them")
    parser.add_argument("--width", type=positive, default=16, help="of an embedding")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    common.join_ranks(args)
    clicks = criteo_clicks(args) if args.criteo else generated_clicks(args)
    seen, held_out = training.split_rows(len(clicks.labels))
    truth = clicks.labels[held_out]
    if len(truth.unique()) < 2:
        sys.exit(f"the held-out fifth of {len(clicks.labels)} samples needs both clicks and others; give more samples")

    torch.manual_seed(args.seed)
    scorer = Scorer(clicks.ids.shape[1], args.width).to(args.device)
    tables = Tables(clicks.ids.shape[1], args.rows, args.width, args.seed).to(args.device)
    runner = nn.parallel.DistributedDataParallel(scorer) if common.ranks() > 1 else scorer
    runner = torch.compile(runner) if args.compile else runner

    def own_logits(rows: Tensor) -> Tensor:
        return runner(clicks.dense[common.own_share(rows)].to(args.device), tables(clicks.ids[rows]))

    def loss_of(source: torch.Generator) -> Tensor:
        rows = training.draw(seen, args, source)
        labels = clicks.labels[common.own_share(rows)].to(args.device)
        return F.binary_cross_entropy_with_logits(own_logits(rows), labels)

    def all_logits(rows: Tensor) -> Tensor:
        logits = own_logits(rows)
        if common.ranks() == 1:
            return logits
        parts = [torch.empty_like(logits) for _ in range(common.ranks())]
        dist.all_gather(parts, logits)
        return torch.cat(parts)

    # Ranks hold different tables, so each would clip by a different norm.
    speed = training.train(nn.ModuleList([tables, scorer]), loss_of, args, clip=False)
    logits = training.predict(all_logits, held_out, args)
    loss, auc = F.binary_cross_entropy_with_logits(logits, truth), roc_auc_score(truth, logits)
    common.say(f"held-out loss {loss:.4f}, AUC {auc:.4f} on {len(truth):,} samples (guessing gives 0.5)")
    common.say_closing_line(args, speed, "samples")


if __name__ == "__main__":
    main()
