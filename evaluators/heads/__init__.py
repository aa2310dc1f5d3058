"""Heads: their interfaces, the built-in ones, and how users' own are loaded and checked."""
