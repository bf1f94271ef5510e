"""Devices, files, progress, metrics and pictures."""
