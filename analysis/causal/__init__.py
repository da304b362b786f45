"""Judge the effects of the interventions that a sweep recorded."""
