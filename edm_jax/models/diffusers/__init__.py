"""Models in the layout of Hugging Face's diffusers, read and written without PyTorch."""
