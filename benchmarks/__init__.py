"""Timings beside PyTorch. Run `python -m benchmarks.compare`."""
