"""Users' files into a store: .npy, .npz, HDF5 and delimited text."""
