"""Per-platform operations, layers, U-Nets and the Denoiser module."""
