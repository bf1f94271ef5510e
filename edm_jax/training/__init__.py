"""`fit`: the train state, the pmap step, checkpoints and callbacks."""
