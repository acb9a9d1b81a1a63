"""Random training loops with failures injected, against the same loops on the CPU with those batches skipped."""
