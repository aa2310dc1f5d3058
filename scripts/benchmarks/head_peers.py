"""Learners as a careful numpy user writes them, with every class allocated from the start."""

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float32]
Labels = NDArray[np.int64]


def slda_loop(x: Rows, y: Labels, classes: int, batch: int, refresh: int = 1000) -> None:
    """Predict, then learn, a batch at a time. Only the weights of changed classes are redone."""
    dim = x.shape[1]
    sums, counts = np.zeros((classes, dim)), np.zeros(classes)
    scatter = np.zeros((dim, dim))
    precision: NDArray[np.floating] = np.eye(dim)
    weights, biases = np.zeros((classes, dim), np.float32), np.full(classes, -np.inf, np.float32)
    deltas = []
    for t in range(0, len(x), batch):
        rows, labels = x[t : t + batch], y[t : t + batch]
        scores = rows @ weights.T
        scores += biases
        scores.argmax(axis=1)
        for i, (row, label) in enumerate(zip(rows, labels, strict=True), t):
            deltas.append((row - sums[label] / max(counts[label], 1)) * (i / (i + 1)) ** 0.5)
            sums[label] += row
            counts[label] += 1
        changed = np.unique(labels) if batch > 1 else labels
        if (t + batch) // refresh > t // refresh:
            stacked, deltas = np.array(deltas), []
            scatter += stacked.T @ stacked
            precision = np.linalg.inv(scatter * ((1 - 1e-4) / (t + batch)) + 1e-4 * np.eye(dim))
            changed = np.flatnonzero(counts)
        means = sums[changed] / counts[changed, None]
        weights[changed] = product = means @ precision
        biases[changed] = (product * means).sum(axis=1) / -2


def er_loop(x: Rows, y: Labels, classes: int, batch: int) -> None:
    """Uniform replay from the arrays in memory, softmax over the classes met so far."""
    weights, biases = np.zeros((classes, x.shape[1]), np.float32), np.zeros(classes, np.float32)
    rng, met = np.random.default_rng(0), 1
    for t in range(0, len(x), batch):
        rows, labels = x[t : t + batch], y[t : t + batch]
        scores = rows @ weights[:met].T
        scores += biases[:met]
        scores.argmax(axis=1)
        met = max(met, int(labels.max()) + 1)
        if t:
            old = rng.integers(t, size=len(rows))
            rows, labels = np.concatenate([rows, x[old]]), np.concatenate([labels, y[old]])
        scores = rows @ weights[:met].T
        scores += biases[:met]
        scores -= scores.max(axis=1, keepdims=True)
        np.exp(scores, out=scores)
        scores /= scores.sum(axis=1, keepdims=True)
        scores[np.arange(len(rows)), labels] -= 1
        weights[:met] -= scores.T @ (rows / len(rows))
        biases[:met] -= scores.mean(axis=0)


class ProductHead:
    """A user's head: one matrix product to predict, and two for a least-squares gradient step."""

    def __init__(self, classes: int, dim: int) -> None:
        self.weights = np.zeros((classes, dim), np.float32)

    def learn(self, x: Rows, y: Labels) -> None:
        errors = x @ self.weights.T
        errors[np.arange(len(y)), y] -= 1
        self.weights -= errors.T @ (x / len(x))

    def predict(self, x: Rows) -> Labels:
        return np.asarray((x @ self.weights.T).argmax(axis=1))


class SumHead(ProductHead):
    """The lightest such head: the product to predict, and class sums to learn."""

    def learn(self, x: Rows, y: Labels) -> None:
        for row, label in zip(x, y.tolist(), strict=True):
            self.weights[label] += row


def bare_loop(head: ProductHead, x: Rows, y: Labels, batch: int) -> None:
    for t in range(0, len(x), batch):
        head.predict(x[t : t + batch])
        head.learn(x[t : t + batch], y[t : t + batch])
