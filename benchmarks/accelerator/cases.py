"""The workloads of the speed comparison."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Case:
    title: str
    preset: str
    shape: tuple[int, ...]
    batch_size: int
    # Overrides of the preset, and the further ones of `--small`.
    settings: dict
    small_settings: dict
    # 0 for training.
    heun_steps: int = 0

    @property
    def items_per_batch(self):
        """Images in a training step, or network evaluations in a batch of samples."""
        return self.batch_size * (2 * self.heun_steps - 1 if self.heun_steps else 1)

    @property
    def item_name(self):
        return "evaluation" if self.heun_steps else "image"

    def shrink(self):
        """Returns the case for `--small`."""
        settings, shape = self.settings | self.small_settings, (8, 8, self.shape[-1])
        return dataclasses.replace(
            self, shape=shape, batch_size=4, settings=settings, heun_steps=min(self.heun_steps, 2)
        )


_SMALL_UNET = {"network.channels": 16, "network.multipliers": (1,), "network.blocks": 1, "network.attention": ()}
_DIT_B = {"network.architecture": "dit", "network.width": 768, "network.depth": 12, "network.heads": 12}
_DIT_B |= {"network.patch": 2, "train.augment": 0, "train.dropout": 0}
_SMALL_DIT = {"network.width": 32, "network.depth": 1, "network.heads": 2}

# In the order of timing, which is by device memory: the largest runs after the other cases' processes have exited.
CASES = {
    "custom": Case("`custom` training", "custom", (32, 32, 3), 64, {}, _SMALL_UNET),
    "sampling": Case("CIFAR DDPM++ sampling", "cifar", (32, 32, 3), 256, {}, _SMALL_UNET, heun_steps=18),
    "dit": Case("DiT-B/2 training", "cifar", (32, 32, 4), 128, _DIT_B, _SMALL_DIT),
    "training": Case("CIFAR DDPM++ training", "cifar", (32, 32, 3), 256, {}, _SMALL_UNET),
}
