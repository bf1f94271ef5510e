"""Limits that hold both for a setting and for the value that it stands for."""

MAX_SEED = 2**32 - 1
MAX_SEEDS = 10_000_000
MAX_TUNED_EVALUATIONS = 30
MAX_LEVELS, MAX_BLOCKS = 10, 64
# The cells of one sample, which is held whole however many tiles it has.
MAX_CELLS = 2**26
