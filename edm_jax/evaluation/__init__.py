"""Feature extractors, statistics, metrics and sweeps."""
