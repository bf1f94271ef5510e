"""Parameterisations, noise distributions, objectives, and exact and guided denoisers."""
