"""Trains a Llama on all of a host's devices from one process. XLA partitions the step; there is no torchrun.

Without a chip, set TORCH_TPU_CPU_DEVICES=4.
"""

import argparse

import llama
import torch

spmd = torch.tpu.spmd

# A transformers model brings its own plan. A weight is [outputs, inputs].
RULES = {f"*.{name}.weight": ("tensor", "fsdp") for name in ("query", "key", "value", "gate", "up")}
RULES |= {f"*.{name}.weight": ("fsdp", "tensor") for name in ("out", "down")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensor", type=int, default=1, help="the devices that split each matrix's work")
    args = parser.parse_args()
    torch.tpu.init()
    count = torch.tpu.device_count()
    if args.tensor < 1 or count % args.tensor:
        parser.error(f"--tensor is {args.tensor} but must divide the {count} devices")

    mesh = spmd.Mesh(range(count), (count // args.tensor, args.tensor), ("fsdp", "tensor"))
    config = llama.CONFIGS["tiny"]
    model = llama.initialise(llama.Llama(config), torch.Generator().manual_seed(0))
    spmd.shard_module(model, mesh, RULES)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def step(number: int) -> None:
        batch = spmd.mark_sharding(llama.counting(config, 8, 16, number).to("tpu"), mesh, ("fsdp", None))
        loss = llama.loss_of(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {number}: loss {loss.item():.4f}")

    for number in range(9):
        step(number)
    with spmd.explain(model) as report:
        step(9)
    print(report)
    print("bytes on each device:", [torch.tpu.memory_allocated(i) for i in range(count)])


if __name__ == "__main__":
    main()
