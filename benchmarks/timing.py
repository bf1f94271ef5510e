"""Timing a call, and running JAX and PyTorch in separate processes."""

import concurrent.futures
import importlib
import multiprocessing
import time

_MIN_SECONDS, _LONG_CALL_SECONDS = 2.0, 10.0


def measure_seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def measure_call_seconds(function):
    # A short call after a pause spends time on page faults, which a real job does not, so it is only a warm-up.
    if (first_seconds := measure_seconds(function)) > _LONG_CALL_SECONDS:
        return first_seconds
    durations = []
    while sum(durations) < _MIN_SECONDS:
        durations.append(measure_seconds(function))
    return sum(durations) / len(durations)


def call_function(module_name, function_name, *arguments):
    return getattr(importlib.import_module(module_name), function_name)(*arguments)


def start_executor():
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def run_in_subprocess(module_name, function_name, *arguments):
    with start_executor() as executor:
        return executor.submit(call_function, module_name, function_name, *arguments).result()
