"""`--engine faiss`: faiss proposes neighbours, and the canonical routine ranks them."""
