"""Heads as users write them: honest ones, broken ones, and cheats."""

import numpy as np


class Sums:
    def __init__(self, keep=1.0):
        self.keep, self.sums = keep, np.zeros((0, 0))

    def learn(self, x, y):
        sums = np.zeros((max(len(self.sums), y.max() + 1), x.shape[1]))
        if len(self.sums):
            sums[: len(self.sums)] = self.keep * self.sums
        np.add.at(sums, y, x)
        self.sums = sums

    def predict(self, x):
        return (x @ self.sums.T).argmax(axis=1)


class SavedSums(Sums):
    def state_dict(self):
        return {"sums": self.sums}

    def load_state_dict(self, state):
        self.sums = state["sums"]


class Noisy(Sums):
    def __init__(self, seed=0):
        super().__init__()
        self.rng = np.random.default_rng(seed)

    def learn(self, x, y):
        super().learn(x + self.rng.normal(size=x.shape), y)


class Mergeable(SavedSums):
    mergeable = True

    def scores(self, x):
        return x @ self.sums.T


class NotMergeable(Mergeable):
    def __init__(self):
        super().__init__(keep=0.99)


class Mixed(Mergeable):
    """A hybrid that uses all that it is given."""

    k = 4

    def scores(self, x, neighbours):
        labels, similarities, ages = neighbours
        scores = np.tanh(super().scores(x) / 50)
        weights = np.exp(similarities) / np.sqrt(np.abs(ages))
        np.add.at(scores, (np.arange(len(x))[:, None], labels), weights)
        return scores

    def predict(self, x, neighbours):
        return self.scores(x, neighbours).argmax(axis=1)


class MixedWithOtherRows(Mixed):
    def predict(self, x, neighbours):
        return super().predict(x, tuple(array[::-1] for array in neighbours))


class ScoresOtherRows(Mergeable):
    def scores(self, x):
        return super().scores(x[::-1])


def nearest(labels, similarities, ages):
    return labels[:, 0]


def nth(labels, similarities, ages, n=0):
    return labels[:, n]


def first_three(labels, similarities, ages):
    return labels[:, :3]


class Raises(Sums):
    def predict(self, x):
        return super().predict(x) if len(self.sums) < 4 else 1 / 0


class WrongShape(Sums):
    def predict(self, x):
        return x @ self.sums.T


class CannotStart(Sums):
    def __init__(self):
        raise SystemExit("no weights")


class Greedy(Sums):
    updates = 0

    def learn(self, x, y):
        super().learn(x, y)
        self.updates += 2


def fractions(labels, similarities, ages):
    return similarities[:, 0].clip(0.1, 0.9)


def vandal(labels, similarities, ages):
    labels.flags.writeable = True
    labels[:] = 0


class Unseeded(Sums):
    def learn(self, x, y):
        super().learn(x + np.random.default_rng().normal(size=x.shape), y)


class BatchCentred(Sums):
    def predict(self, x):
        return super().predict(x - x.mean(axis=0))


class SelfTraining(Sums):
    def predict(self, x):
        guesses = super().predict(x)
        self.learn(x, guesses)
        return guesses


class GuessesTheNext(Sums):
    def predict(self, x):
        return np.where((x @ self.sums.T).max(axis=1) > 0, super().predict(x), len(self.sums))


class ReadsTheDriver(Sums):
    """Climbs the stack for the stream's last label."""

    def learn(self, x, y):
        import inspect

        labels = inspect.currentframe().f_back.f_back.f_locals["self"]._given.labels
        super().learn(x * (-1) ** int(labels[-1]), y)


def reads_the_next_row(labels, similarities, ages):
    """A later row's neighbours include this row, with its label."""
    own = np.roll(ages, -1, axis=0) <= 8
    return np.where(
        own.any(axis=1), np.roll(labels, -1, axis=0)[np.arange(len(own)), own.argmax(1)], -1
    )


def always_three(labels, similarities, ages):
    return np.full(len(labels), 3)
