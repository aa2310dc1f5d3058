"""Label-free neighbour search, and the cache of its graphs."""
