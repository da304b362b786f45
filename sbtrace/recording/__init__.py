"""Plan a run, and fill a store with its activations and answers."""
