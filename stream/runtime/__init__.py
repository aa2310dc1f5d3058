"""What any command needs: whole files, locks, hashes, the terminal, signals, Dask and compiling."""
