"""Readers of file formats that know nothing of models or data sets."""
