"""The exact join on CUDA devices. Only `engine` and `probe` load without torch."""
