"""Readers of weights that other programs wrote. None of them runs anything in a file."""
