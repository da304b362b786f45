"""Read from a cube what an analysis needs: features, labels, items and folds."""
