"""edm_jax's side of a case. It also runs against other checkouts, so it imports few of the package's internals."""

import dataclasses
import gzip
import json
import tempfile
from pathlib import Path

import jax

import edm_jax as edm
from benchmarks.accelerator.kernel_profile import read_kernel_events, summarize_kernels
from benchmarks.jax_workloads import describe_network, make_train_function
from edm_jax.data.space import DataSpace
from edm_jax.models.model import sampling_precision
from edm_jax.settings.models import outline_model
from edm_jax.settings.recipe import recipe_from
from tests.helpers import randomised


def _make_abstract_model(case):
    config = edm.make_config(edm.preset(case.preset), case.settings, {"train.batch": case.batch_size})
    return outline_model(config, DataSpace(case.shape))


def describe_case_network(case):
    # The caller is PyTorch's worker, whose device this process must not open.
    jax.config.update("jax_platforms", "cpu")
    return describe_network(_make_abstract_model(case))


class JaxWorkload:
    def __init__(self, case):
        edm.initialize()
        model = _make_abstract_model(case)
        # Zero-initialized layers run faster than trained ones.
        model = dataclasses.replace(model, variables=randomised(model.variables))
        if case.heun_steps:

            def sample(batch_count):
                seeds = range(batch_count * case.batch_size)
                return float(edm.generate(model, seeds, steps=case.heun_steps, batch=case.batch_size)[0].mean())

            self.run_batches, configuration = sample, sampling_precision(model, model.config.precision)
            # `generate` compiles only by running.
            sample(1)
        else:
            self.run_batches, layout = make_train_function(model)
            configuration = f"{recipe_from(model).precision}, micro-batch {layout.size}"
        self.description = {
            "device": jax.devices()[0].device_kind,
            "configuration": f"jax {jax.__version__}, {configuration}, {model.parameter_count:,} parameters",
            "package_directory": str(Path(edm.__file__).parent),
        }

    def release_memory(self):
        """JAX's allocator keeps its memory until the process exits."""

    def get_peak_memory(self):
        return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")

    def profile_kernels(self, batch_count, output_prefix):
        """Writes each kernel's time to `output_prefix`.kernels.json, and returns the totals."""
        options = jax.profiler.ProfileOptions()
        # Tracing Python's calls would slow the host, and so add idle time on the device.
        options.python_tracer_level, options.enable_hlo_proto = 0, False
        with tempfile.TemporaryDirectory() as trace_directory:
            with jax.profiler.trace(trace_directory, profiler_options=options):
                self.run_batches(batch_count)
            [trace_path] = Path(trace_directory).rglob("*.xplane.pb")
            profile_data = jax.profiler.ProfileData.from_file(str(trace_path))
        events = read_kernel_events(profile_data, is_cpu=jax.default_backend() == "cpu")
        summary, kernels = summarize_kernels(events, batch_count)
        Path(f"{output_prefix}.kernels.json").write_text(json.dumps(kernels, indent=1))
        return summary

    def save_hlo(self, output_prefix):
        """Writes the optimized HLO of the largest compiled program, which is the train step or the sampler."""
        executables = jax.devices()[0].client.live_executables()
        text = max((module.to_string() for program in executables for module in program.hlo_modules()), key=len)
        Path(f"{output_prefix}.hlo.txt.gz").write_bytes(gzip.compress(text.encode(), compresslevel=4))
