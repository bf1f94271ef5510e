"""The check before a long run: `python -m benchmarks.accelerator`."""
