"""Compiles the benchmarks' workloads for each generation of TPU. Exits with 1 if a program is refused."""

import argparse
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import chip, workloads
from torch_systolic import _C
from torch_systolic._runtime import events
from torch_systolic.plan import Compiler
from torch_systolic.plan._dry import dry_run


def decoding_programs(workload):
    """Of the benchmarks' chat model, cut down to two layers."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig(vocab_size=49152, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    cache = {"cache_implementation": "static", "disable_compile": True} if workload == "decode-static" else {}
    seen = []
    _C.set_lowers_for_tpu(True)
    with dry_run(), events.observe(seen.append):
        prompt = torch.arange(3, 12)[None].to("tpu")
        LlamaForCausalLM(config).to("tpu").generate(prompt, min_new_tokens=4, max_new_tokens=4, **cache).tolist()
    return [event.program.stablehlo() for event in seen if isinstance(event, events.NewProgram)]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.tpu.gate_workloads", description=__doc__)
    parser.add_argument("--tpus", nargs="+", default=["v5e", "v5p", "v6e", "tpu7x"])
    parser.add_argument("--workloads", nargs="+", default=[*workloads.TRAINING, *workloads.DECODING])
    options = parser.parse_args()
    torch.tpu.init()
    programs = {
        name: decoding_programs(name) if name in workloads.DECODING else chip.steady_programs(name)
        for name in options.workloads
    }
    status = 0
    for tpu in options.tpus:
        with Compiler(tpu) as compiler:
            for name, texts in programs.items():
                try:
                    print(tpu, name, len(texts), "programs", chip.price(compiler, texts), flush=True)
                except RuntimeError as error:
                    print(tpu, name, "REFUSED", error, flush=True)
                    status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
