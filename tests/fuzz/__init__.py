"""A differential fuzzer: random programs give the same results on the device as in eager mode on the CPU.

`python -m tests.fuzz --help` lists the options.
"""
