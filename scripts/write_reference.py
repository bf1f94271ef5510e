"""Prints docs/reference.md, from the signatures and docstrings of the public names. A test compares the two."""

import collections
import dataclasses
import functools
import inspect
import re

import edm_jax as edm

SECTIONS = {
    "Training and models": ("settings.config", "settings.presets", "settings.training", "settings.distilling", "settings.exporting", "settings.models", "training", "models", "data", "runtime", "errors"),
    "Using a model": ("settings.tasks", "settings.sampling", "inference"),
    "Scores": ("settings.scoring", "settings.sweeping", "evaluation"),
    "Objectives": ("diffusion.objectives", "diffusion.noise"),
    "Parameterisations": ("diffusion.parameterisations",),
    "Networks and denoisers": ("networks", "diffusion"),
    "Grids and solvers": ("sampling",),
}  # fmt: skip


def signature(thing):
    """Without types, and with only plain defaults, which read the same under every version of every library."""

    def plain(parameter):
        is_plain = parameter.default is parameter.empty or isinstance(
            parameter.default, int | float | str | tuple | None
        )
        default = parameter.default if is_plain else ...
        if isinstance(default, float):
            # The last digits of a computed default differ between processors.
            default = float(f"{default:.6g}")
        return parameter.replace(annotation=parameter.empty, default=default)

    hidden = ("parent", "name", "_class") if inspect.isclass(thing) else ("self",)
    parameters = [plain(p) for p in inspect.signature(thing).parameters.values() if p.name not in hidden]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "…")


def prose(thing):
    text = inspect.cleandoc(thing.__doc__ or "")
    if not text or (dataclasses.is_dataclass(thing) and text.startswith(f"{thing.__name__}(")):
        raise ValueError(f"{thing.__name__} is public, so it needs a docstring.")

    def as_list(match):
        described = ", ".join(re.findall(r"^    ([\w, ]+):", match[1], flags=re.MULTILINE)).split(", ")
        if gone := set(described) - set(inspect.signature(thing).parameters):
            raise ValueError(f"The docstring of {thing.__name__} describes {gone}, which it does not have.")
        return re.sub(r"^    ([\w, ]+):", r"- `\1`:", match[1].replace("\n        ", " "), flags=re.MULTILINE)

    text = re.sub(r"(?:Args|Attributes):\n((?:    .*\n?)+)", as_list, text)
    return re.sub(r"Example:\n((?:    .*\n?)+)", lambda match: f"```python\n{inspect.cleandoc(match[1])}\n```", text)


def members(cls):
    """Those of its own that have a docstring."""
    for name, member in vars(cls).items():
        function = member.func if isinstance(member, functools.cached_property) else getattr(member, "fget", member)
        is_public = name == "__call__" or not name.startswith("_")
        if is_public and inspect.isfunction(function) and function.__doc__ and "flax" not in function.__module__:
            arguments = signature(function) if function is member else ""
            yield f"- `.{name}{arguments}`: {' '.join(function.__doc__.split())}"


def entry(name):
    thing = getattr(edm, name)
    # Users get these, and do not make them.
    is_result = name in (
        "Model",
        "Score",
        "SweepResult",
        "Event",
        "TunedSampler",
        "Batch",
        "Step",
        "Metric",
        "UserError",
    )
    parts = [f"### `{name}{'' if is_result else signature(thing)}`", prose(thing)]
    return "\n\n".join(filter(None, [*parts, "\n".join(members(thing)) if inspect.isclass(thing) else ""]))


def reference():
    entries = collections.defaultdict(list)
    for name in sorted(edm.__all__, key=lambda name: (name[0].isupper(), name)):
        module = getattr(edm, name).__module__.removeprefix("edm_jax.")
        entries[next(title for title, places in SECTIONS.items() if module.startswith(places))].append(entry(name))
    head = "# Python reference\n\nEvery public name, as `edm.NAME` after `import edm_jax as edm`. `make docs` writes this page from the code."
    return "\n\n".join([head, *(f"## {title}\n\n" + "\n\n".join(entries[title]) for title in SECTIONS)]) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
