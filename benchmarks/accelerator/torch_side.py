"""PyTorch's side of a case: the twin network, channels-last, compiled, and under 16-bit autocast."""

import functools

import torch
import torch._functorch.config

from benchmarks import torch_workloads
from benchmarks.torch_workloads import DEVICE
from benchmarks.twins import build_twin


class TorchWorkload:
    def __init__(self, case, network_description, compile_backend):
        torch.manual_seed(0)
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")
        module = build_twin(network_description).eval()
        parameter_count = sum(parameter.numel() for parameter in module.parameters())
        dtype = torch.float16 if case.heun_steps else torch.bfloat16
        self.description = {
            "device": torch.cuda.get_device_name() if DEVICE == "cuda" else "cpu",
            "configuration": f"torch {torch.__version__}, {dtype}, compiled by {compile_backend}",
            "parameter_ratio": parameter_count / network_description["parameter_count"],
            "flop_ratio": torch_workloads.count_flops(module, case.shape) / network_description["flops"],
        }
        module = module.to(DEVICE, memory_format=torch.channels_last)
        network = torch.compile(module, backend=compile_backend, dynamic=False)
        # Moving the last axis gives channels-last strides.
        batch_shape = (case.batch_size, *case.shape)
        if case.heun_steps:
            denoise = functools.partial(torch_workloads.apply_edm_denoiser, network)

            def sample(batch_count):
                with torch.inference_mode(), torch.autocast(DEVICE, dtype):
                    noises = (torch.randn(batch_shape, device=DEVICE).movedim(-1, 1) for _ in range(batch_count))
                    batches = [torch_workloads.sample_heun(denoise, noise, case.heun_steps) for noise in noises]
                    return torch.cat(batches).cpu()[0].mean().item()

            self.run_batches = sample
        else:
            images = (2 * torch.rand(batch_shape, device=DEVICE) - 1).movedim(-1, 1)
            self.run_batches = torch_workloads.make_train_function(module, network, [images], dtype)
        # By default the backward pass compiles after the forward pass has run, with all activations on the device.
        with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
            self.run_batches(1)
        if DEVICE == "cuda":
            # The peak so far includes the workspaces of cuDNN's autotuning.
            torch.cuda.reset_peak_memory_stats()

    def release_memory(self):
        torch.cuda.empty_cache()

    def get_peak_memory(self):
        return torch.cuda.max_memory_allocated() if DEVICE == "cuda" else None
