"""The speed comparison's records as Markdown."""

import statistics

from benchmarks.accelerator.cases import CASES
from benchmarks.accelerator.kernel_profile import CATEGORIES
from benchmarks.accelerator.speed import TORCH

_MAX_TWIN_DIFFERENCE = 0.05
_LISTED_KERNEL_COUNT, _MAX_NAME_LENGTH = 8, 48
_TWIN_NOTE = (
    "PyTorch omits augmentation. For `custom` it uses fused Adam in place of Muon, and omits weight normalization. "
    "These differences favour PyTorch."
)


def _is_twin_matched(record):
    return all(abs(record.get(key, 1) - 1) <= _MAX_TWIN_DIFFERENCE for key in ("parameter_ratio", "flop_ratio"))


def is_successful(records):
    """A failed profile does not fail the comparison."""
    return all(record["rates"] and "error" not in record and _is_twin_matched(record) for record in records)


def _format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return ["| " + " | ".join(map(str, cells)) + " |" for cells in lines] + [""] if rows else []


def _format_spread(values, number_format):
    median, low, high = (format(reduce(values), number_format) for reduce in (statistics.median, min, max))
    return f"{median} ({low}–{high})"


def _format_ratio(record, records):
    """Of the rates in each round. Empty unless PyTorch ran the case on the same device."""
    for peer in records:
        is_peer = peer is not record and (peer["case"], peer["side"]) == (record["case"], TORCH.name)
        if is_peer and peer["rates"] and peer["device"] == record["device"]:
            ratios = [ours / theirs for ours, theirs in zip(record["rates"], peer["rates"], strict=False)]
            return _format_spread(ratios, ".2f")
    return ""


def _format_rates(records):
    header = ["case", "batch", "side", "median (range)", "ratio to PyTorch", "first result, s", "peak memory, GB"]
    rows = [
        [
            CASES[record["case"]].title,
            record["batch_size"],
            record["side"],
            f"{_format_spread(record['rates'], ',.0f')} {CASES[record['case']].item_name}s/s",
            _format_ratio(record, records),
            f"{record['first_result_seconds']:.0f}",
            f"{record['peak_memory_bytes'] / 1e9:.1f}" if record["peak_memory_bytes"] else "",
        ]
        for record in records
        if record["rates"]
    ]
    return _format_table(header, rows)


def _format_profiles(records):
    rows, kernel_lines = [], []
    for record in (record for record in records if "profile" in record):
        profile, item_count = record["profile"], record["items_per_batch"]
        name, by_category = f"{record['case']}, {record['side']}", profile["microseconds_by_category"]
        microseconds = [sum(by_category.values()), *map(by_category.get, CATEGORIES), profile["idle_microseconds"]]
        kernel_count = profile["kernel_count"] * record["batch_size"] / item_count
        timed = f"{1e6 / statistics.median(record['rates']):.1f}"
        rows.append([name, timed, *(f"{value / item_count:.1f}" for value in microseconds), f"{kernel_count:,.0f}"])
        slowest = list(profile["microseconds_by_name"].items())[:_LISTED_KERNEL_COUNT]
        entries = (f"`{kernel[:_MAX_NAME_LENGTH]}` {value / item_count:.1f}" for kernel, value in slowest)
        kernel_lines.append(f"- {name}: {', '.join(entries)}")
    header = ["µs an image or evaluation", "timed", "all kernels", *CATEGORIES, "idle in the trace", "kernels a step"]
    return (
        [*_format_table(header, rows), "The slowest kernels, in the same unit:", "", *kernel_lines, ""] if rows else []
    )


def _format_details(record):
    details = [record[key] for key in ("device", "configuration", "flags") if record.get(key)]
    if "flop_ratio" in record:
        verdict = "within" if _is_twin_matched(record) else "NOT WITHIN"
        details.append(
            f"{record['parameter_ratio']:.3f} times the parameters and {record['flop_ratio']:.3f} times the FLOPs, "
            f"{verdict} {_MAX_TWIN_DIFFERENCE:.0%}"
        )
    labels = {"first_error": "repeated alone after", "error": "FAILED", "profile_error": "profiling failed"}
    details += [f"{label}: {record[key]}" for key, label in labels.items() if key in record]
    return f"- {record['case']}, {record['side']}: {'; '.join(details) or 'not finished'}"


def format_speed_report(records):
    """Returns the lines. The rates come last, where a terminal shows them."""
    notes = [_TWIN_NOTE, ""] if any("flop_ratio" in record for record in records) else []
    return [*map(_format_details, records), "", *_format_profiles(records), *notes, *_format_rates(records)]
