"""The baselines' published rules, a row or a batch at a time, in float64. None is product code."""

import numpy as np

from tests.reference import horizon


class Ncm:
    def __init__(self, score="euclidean"):
        self.score, self.rows, self.means = score, {}, {}

    def learn(self, x, y):
        for row, label in zip(x, y, strict=True):
            self.rows.setdefault(label, []).append(row)
            self.means[label] = np.mean(self.rows[label], axis=0)

    def scores(self, x):
        means = np.array(list(self.means.values()))
        if self.score == "cosine":
            return x @ means.T / np.linalg.norm(means, axis=1).clip(1e-300)
        return -((x[:, None] - means) ** 2).sum(axis=2)


class Slda:
    def __init__(self, shrinkage=1e-4, refresh=1000):
        self.epsilon, self.refresh = shrinkage, refresh
        self.t, self.means, self.counts, self.sigma, self.precision = 0, {}, {}, 0, None

    def learn(self, x, y):
        for row, c in zip(x, y, strict=True):
            delta, t = row - self.means.get(c, 0), self.t
            self.sigma = (t * self.sigma + t / (t + 1) * np.outer(delta, delta)) / (t + 1)
            self.counts[c] = self.counts.get(c, 0) + 1
            self.means[c] = self.means.get(c, 0) + delta / self.counts[c]
            self.t += 1
            if self.t % self.refresh == 0:
                self.settle()

    def settle(self):
        shrunken = (1 - self.epsilon) * self.sigma + self.epsilon * np.eye(len(self.sigma))
        self.precision = np.linalg.inv(shrunken)

    def scores(self, x):
        means = np.array(list(self.means.values()))
        weights = means if self.precision is None else means @ self.precision
        return x @ weights.T - (weights * means).sum(axis=1) / 2


class Ridge:
    def __init__(self, penalty=1.0):
        self.penalty, self.gram, self.sums = penalty, 0, {}

    def learn(self, x, y):
        self.gram += x.T @ x
        for row, c in zip(x, y, strict=True):
            self.sums[c] = self.sums.get(c, 0) + row

    def scores(self, queries):
        """By the normal equations, in which X' times one-hot targets is the class sums."""
        left = self.gram + self.penalty * np.eye(len(self.gram))
        return queries @ np.linalg.solve(left, np.array(list(self.sums.values())).T)


class Lifted:
    def __init__(self, inner, width, seed, lift):
        self.inner, self.width, self.seed, self.lift = inner, width, seed, lift
        self.w = None

    def features(self, x):
        if self.w is None:
            shape = x.shape[1], self.width
            self.w = np.random.default_rng(self.seed).standard_normal(shape, np.float32)
        return self.lift(x @ self.w)

    def learn(self, x, y):
        self.inner.learn(self.features(x), y)

    def scores(self, x):
        return self.inner.scores(self.features(x))

    def settle(self):
        getattr(self.inner, "settle", lambda: None)()


def RanPac(width, penalty, seed=0):
    return Lifted(Ridge(penalty), width, seed, lambda z: np.maximum(z, 0))


def RanDumb(width, gamma, seed=0, **slda):
    phases = 2 * np.pi * np.random.default_rng([seed, 1]).random(width, np.float32)

    def waves(z):
        return np.sqrt(2 / width) * np.cos(np.sqrt(2 * gamma) * z + phases)

    return Lifted(Slda(**slda), width, seed, waves)


class Fecam:
    def __init__(self, diagonal=1.0, off_diagonal=1.0, power=1.0, growth=0.1):
        self.gammas, self.power, self.growth = (diagonal, off_diagonal), power, growth
        self.rows, self.renewed_at, self.precisions = {}, {}, {}

    def tukey(self, x):
        return np.sign(x) * np.abs(x) ** self.power

    def precision(self, rows):
        eye = np.eye(len(rows[0]))
        sigma = np.cov(self.tukey(np.array(rows)).T, bias=True)
        if not sigma.any():
            return eye
        on, off = sigma[eye == 1].mean(), sigma[eye == 0].mean()
        sigma = sigma + self.gammas[0] * on * eye + self.gammas[1] * off * (1 - eye)
        return np.linalg.pinv(sigma / np.sqrt(np.outer(np.diag(sigma), np.diag(sigma))), 1e-10)

    def learn(self, x, y):
        for row, c in zip(x, y, strict=True):
            self.rows.setdefault(c, []).append(row)
            count, then = len(self.rows[c]), self.renewed_at.get(c, 0)
            if count - then >= then * self.growth:
                self.renewed_at[c], self.precisions[c] = count, self.precision(self.rows[c])

    def scores(self, x):
        def unit(row):
            return self.tukey(row) / np.linalg.norm(self.tukey(row)).clip(1e-300)

        means = {c: unit(np.mean(rows, axis=0)) for c, rows in self.rows.items()}
        return np.array(
            [
                [-(q - m) @ self.precisions[c] @ (q - m) for c, m in means.items()]
                for q in map(unit, x)
            ]
        )


class Sgd:
    def __init__(self, loss="ce", lr="auto", weight_decay=0.0, pace=1.0):
        self.loss, self.lr, self.decay, self.w, self.b = loss, lr, weight_decay, [], []
        self.pace, self.rows, self.before = pace, [], []

    @staticmethod
    def spread(rows):
        return np.var(np.array(rows) - rows[0], axis=0).sum() if len(rows) else 0

    def seen(self, x):
        """Under lr=auto, by the mean and the spread of the rows `before` the incoming ones."""
        if self.lr != "auto":
            return x
        spread = self.spread(self.before)
        return (x - np.mean(self.before, axis=0)) / spread**0.5 if spread else 0 * x

    def meet(self, x, y):
        self.rows = [*self.rows, *x]
        self.before = self.before if self.lr != "auto" or self.spread(self.before) else self.rows
        while len(self.w) <= max(y):
            self.w, self.b = [*self.w, np.zeros(x.shape[1])], [*self.b, 0.0]
        self.w, self.b = np.array(self.w), np.array(self.b)

    def slope(self, row, label, among):
        scores, slope = self.w @ row + self.b, np.zeros(len(self.b))
        if self.loss == "hinge":
            rival = max((c for c in among if c != label), key=scores.__getitem__, default=None)
            if rival is not None and 1 + scores[rival] - scores[label] > 0:
                slope[rival], slope[label] = 1, -1
            return slope
        slope[among] = np.exp(scores[among] - scores[among].max())
        slope /= slope.sum()
        slope[label] -= 1
        return slope

    def stepped(self, x, y, incoming=0):
        """Under ACE the first `incoming` rows compete among their own classes."""
        every, present = list(range(len(self.b))), sorted(set(y[:incoming]))
        among = [present if self.loss == "ace" and i < incoming else every for i in range(len(x))]
        x, auto = self.seen(x), self.lr == "auto"
        slopes = np.array([self.slope(*row) for row in zip(x, y, among, strict=True)]) / len(x)
        rate = self.pace * (2 * len(x) ** 0.75 if auto else self.lr)
        if auto and self.spread(self.rows):
            slopes *= self.spread(self.before) / self.spread(self.rows)
        w = self.w - rate * (slopes.T @ x + self.decay * self.w)
        return w, self.b if auto else self.b - rate * slopes.sum(0)

    def learn(self, x, y):
        self.meet(x, y)
        self.w, self.b = self.stepped(x, y)
        self.before = self.rows

    def scores(self, x):
        return self.seen(x) @ self.w.T + self.b


class Er(Sgd):
    def __init__(self, loss="ce", sampling="uniform", replay=1, pool=5, seed=0, **sgd):
        super().__init__(loss, **sgd)
        self.pool, self.replay = pool if sampling == "mir" else 1, replay
        self.rng, self.memory = np.random.default_rng(seed), []

    def learn(self, x, y):
        self.meet(x, y)
        rows, wanted = list(zip(x, y, strict=True)), self.replay * len(x)
        recalled = []
        if self.memory:
            drawn = self.rng.integers(len(self.memory), size=self.pool * wanted)
            recalled = [self.memory[i] for i in drawn]
            after = self.stepped(x, y, len(x))

            def loss(w, b, row, label):
                row = self.seen(row)
                return np.logaddexp.reduce(w @ row + b) - (w @ row + b)[label]

            recalled.sort(key=lambda old: loss(self.w, self.b, *old) - loss(*after, *old))
        both = rows + recalled[:wanted]
        self.w, self.b = self.stepped(np.array([r for r, _ in both]), [c for _, c in both], len(x))
        self.memory, self.before = self.memory + rows, self.rows


def batches(rows, warm, batch, delay, cost):
    """For each batch of labels, in order: its rows, and whether it is trained on."""
    found = [(range(i, min(i + batch, warm)), True) for i in range(0, warm, batch)]
    ends = sorted({min(horizon(i, batch, delay), rows) for i in range(rows + delay + batch + 1)})
    trained = {int(n * cost + 1e-9) for n in range(len(ends))}
    pairs = enumerate(zip(ends, ends[1:], strict=False))  # noqa: RUF007
    return found + [(range(warm + a, warm + b), n in trained) for n, (a, b) in pairs]


def scores_by_row(head, x, y, test_x, *, warm, batch, delay, cost):
    """For each stream row and then each test row: {label: score}, empty if nothing is learned."""
    waiting, order, found = batches(len(x) - warm, warm, batch, delay, cost), [], []
    limits = [warm + horizon(i, batch, delay) for i in range(len(x) - warm)] + [len(x)] * len(
        test_x
    )
    for query, limit in zip([*x[warm:], *test_x], limits, strict=True):
        while waiting and waiting[0][0].stop <= limit:
            rows, trains = waiting.pop(0)
            if trains:
                order += [label for label in dict.fromkeys(y[rows]) if label not in order]
                head.learn(x[rows], [order.index(label) for label in y[rows]])
        if len(found) == len(x) - warm and hasattr(head, "settle"):
            head.settle()
        found.append(dict(zip(order, head.scores(query[None])[0], strict=True)) if order else {})
    return found
