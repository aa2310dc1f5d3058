"""Runs heads under the horizon rule, and decides which labels each may have and when.

`passes` is the way in. It takes `Trial`s and an `OrderedStream`, and returns their `Predictions`.
"""
