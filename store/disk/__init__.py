"""Read and write the files of a Zarr store, with the receipts that show it is whole."""
