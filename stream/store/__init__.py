"""Stored streams: the HDF5 store, and the same view of .npy folders and arrays."""
