"""What is timed. Both sides build their work from these descriptions."""

import dataclasses

DDPM, VAE = "google/ddpm-cifar10-32", "stabilityai/sd-vae-ft-mse"
# Their heads, of 64 channels, and their blocks.
DITS = {"dit-s": (6, 12), "dit-b": (12, 12)}


@dataclasses.dataclass(frozen=True)
class Case:
    title: str
    # "sample", "train", "features", "decode", or "accuracy" and "distilled", in which only PyTorch takes these steps
    work: str
    # A preset, one of DITS, or "ddpm" for the hub's model.
    network: str
    shape: tuple[int, ...]
    # On a CPU, and on an accelerator.
    batches: tuple[int, int]
    # Heun's steps, or the training steps, in one timed call.
    steps: int = 1
    # PyTorch's, where the two sides differ.
    solver: str = "heun"

    @property
    def passes(self) -> int:
        """The evaluations or training steps that a call's time is divided among. The rest count whole images."""
        return {"sample": 2 * self.steps - 1, "train": self.steps}.get(self.work, 1)


CASES = {
    "cifar": Case("Sampling, CIFAR DDPM++", "sample", "cifar", (32, 32, 3), (16, 256), 6),
    "ddpm": Case("Sampling, ddpm-cifar10-32", "sample", "ddpm", (32, 32, 3), (16, 256), 10),
    "ddpm-12": Case("Sampling, ddpm-cifar10-32", "sample", "ddpm", (32, 32, 3), (12, 12), 10),
    "ddpm-1": Case("Sampling, ddpm-cifar10-32", "sample", "ddpm", (32, 32, 3), (1, 1), 18),
    "demo": Case("Sampling, the demo's network", "sample", "demo", (28, 28, 1), (64, 1024), 8),
    "cifar-train": Case("Training, CIFAR DDPM++", "train", "cifar", (32, 32, 3), (32, 128)),
    "demo-train": Case("Training, the demo's network", "train", "demo", (28, 28, 1), (64, 512)),
    "inception": Case("Inception features", "features", "", (32, 32, 3), (64, 256)),
    "accuracy": Case("Images as accurate as Heun's 35 evaluations", "accuracy", "ddpm", (32, 32, 3), (64, 64), 18),
    "distilled": Case("Images in two steps, against Heun's 35", "distilled", "demo", (28, 28, 1), (1024, 1024), 18),
    "distilled-ipndm": Case(
        "The same, against iPNDM's 10", "distilled", "demo", (28, 28, 1), (1024, 1024), 10, "ipndm"
    ),
    "ncsnpp-64": Case("Sampling, NCSN++ at 64×64", "sample", "ffhq:ncsnpp", (64, 64, 3), (4, 64), 3),
    "adm-64": Case("Sampling, ADM at 64×64", "sample", "imagenet", (64, 64, 3), (4, 64), 2),
    "odd": Case("Sampling, the demo's network at 17×23", "sample", "demo", (17, 23, 3), (64, 1024), 8),
    "vae": Case("Decoding 256×256, sd-vae-ft-mse", "decode", "", (32, 32, 4), (4, 32)),
    "vae-512": Case("Decoding 512×512, sd-vae-ft-mse", "decode", "", (64, 64, 4), (1, 8)),
    "dit-s": Case("Sampling, DiT-S/2", "sample", "dit-s", (32, 32, 4), (8, 256), 3),
    "dit-b": Case("Sampling, DiT-B/2", "sample", "dit-b", (32, 32, 4), (4, 256), 2),
    "series": Case("Sampling, custom on series of 512", "sample", "custom", (512, 2), (32, 1024), 3),
    "series-train": Case("Training, custom on series of 512", "train", "custom", (512, 2), (64, 512)),
    "volume": Case("Sampling, custom on 32³", "sample", "custom", (32, 32, 32, 1), (4, 32), 2),
    "volume-train": Case("Training, custom on 16³", "train", "custom", (16, 16, 16, 1), (16, 128)),
}
