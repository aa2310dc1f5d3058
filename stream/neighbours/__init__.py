"""The neighbour search, which sees features and never a label, and the cache of its graphs.

Start at `join`, which gives a graph block by block, from the `cache` or from a search. `graph` keys
the blocks, and `engines` says who searches: `exact/`, `approx/`, `cuda/` or `faiss/`.
"""
