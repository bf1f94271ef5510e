"""Inception weights in the official file's format, for timing and parity. They do not give FID."""

import huggingface_hub
import safetensors.torch
import torch


def write_inception_stand_in(path, zipped=True):
    """torchvision's ImageNet weights, with the FID network's 1008 classes and no auxiliary head."""
    published = huggingface_hub.hf_hub_download("timm/inception_v3.tv_in1k", "model.safetensors")
    tensors = {k: v for k, v in safetensors.torch.load_file(published).items() if not k.startswith("AuxLogits")}
    tensors |= {"fc.weight": torch.zeros(1008, 2048), "fc.bias": torch.zeros(1008)}
    torch.save(tensors, path, _use_new_zipfile_serialization=zipped)
    return path


def write_dit(directory, heads, blocks):
    """With random weights and, as in the published models, one embedding."""
    import diffusers

    dit = diffusers.DiTTransformer2DModel(heads, 64, num_layers=blocks)
    for block in dit.transformer_blocks:
        block.norm1.emb.load_state_dict(dit.transformer_blocks[0].norm1.emb.state_dict())
    dit.save_pretrained(directory)
    diffusers.EDMEulerScheduler().save_pretrained(directory)
    return directory
