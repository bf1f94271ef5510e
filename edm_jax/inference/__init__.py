"""Using a trained model: samples, observations and editing, tuning a sampler, post-hoc EMA."""
