"""Grids, schedules, solvers and the scan that drives them."""
