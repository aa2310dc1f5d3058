"""The definitions as plain float64 loops. Nothing here imports the product."""

import numpy as np


def horizon(row, batch, delay):
    return max(0, row // batch * batch - delay)


def distances(query, memory, metric):
    query, memory = query.astype(np.float64), memory.astype(np.float64)
    if metric == "euclidean":
        return np.sqrt(((memory - query) ** 2).sum(axis=1)).astype(np.float32)
    lengths = np.sqrt((memory**2).sum(axis=1)) * np.sqrt((query**2).sum())
    gaps = 1 - (memory * query).sum(axis=1) / np.where(lengths > 0, lengths, 1)
    return np.where(gaps > 2.0**-48, gaps, 0).astype(np.float32)


def nearest(query, memory, k, metric):
    apart = distances(query, memory, metric)
    order = np.argsort(apart, kind="stable")[:k]
    return order, apart[order]


def graph(queries, memory, horizons, k, metric):
    rows, apart = np.full((len(queries), k), -1), np.full((len(queries), k), np.inf, np.float32)
    for i, (query, h) in enumerate(zip(queries, horizons, strict=True)):
        found, gaps = nearest(query, memory[:h], k, metric)
        rows[i, : len(found)], apart[i, : len(found)] = found, gaps
    return rows, apart


def vote(labels, apart, weights="uniform", ties="nearest"):
    totals = {}
    for label, distance in zip(labels, map(float, apart), strict=True):
        if weights == "uniform":
            weight = 1
        elif apart[0] == 0:
            weight = distance == 0
        else:
            weight = 1 / distance
        totals[label] = totals.get(label, 0) + weight
    tied = [label for label, total in totals.items() if total == max(totals.values())]
    return None if not tied else min(tied) if ties == "smallest" else tied[0]


def knn(query, x, y, metric, k=1, **rule):
    rows, apart = nearest(query, x, k, metric)
    return vote([y[row] for row in rows], apart, **rule)


def blind(learned, window=1):
    recent = list(learned[-window:])[::-1]
    return max(recent, key=recent.count, default=None)


def scaled(x, held_out):
    """Rows standardised by the rows up to them, and held-out rows by all."""
    x = x.astype(np.float64)

    def by(rows, values):
        deviation = rows.std(axis=0)
        return ((values - rows.mean(axis=0)) / np.where(deviation > 0, deviation, 1)).astype("f")

    return np.array([by(x[: i + 1], x[i]) for i in range(len(x))]), by(x, held_out)


def replay(head, options, x, y, test_x, *, metric, batch, delay, warm=0, **more):
    """Predictions for x[warm:] and for test_x. The first `warm` rows are learned beforehand.

    `labelled` says which rows get a label, and `held[n]` lists those in memory once n rows have
    passed. With `tested_at`, there are test predictions after each of those counts of stream rows.
    """
    labelled = more.get("labelled", np.full(len(x), True))
    ks = [k for k in (1, 2, 4, 8, 16, 32, 64) if k <= options.get("max_k", 16)]
    own = {k: [] for k in ks}  # Whether each k was right, for the labelled rows.

    def acm_k(learned):
        period, window = options.get("period", 1000), options.get("window", 1000)
        moment = labelled[warm : warm + learned].sum() // period * period
        if moment == 0:
            return min(options.get("start_k", 2), ks[-1])
        return max(ks, key=lambda k: sum(own[k][:moment][-window:]))

    def memory(learned):
        rows = more["held"][warm + learned] if "held" in more else range(warm + learned)
        return x[list(rows)], [y[row] for row in rows]

    def predict(query, learned):
        if head == "blind":
            return blind([y[row] for row in range(warm + learned) if labelled[row]], **options)
        rule = options if head == "knn" else {"k": acm_k(learned), "ties": "smallest"}
        return knn(query, *memory(learned), metric, **rule)

    online = []
    for i in range(len(x) - warm):
        h = horizon(i, batch, delay)
        online.append(predict(x[warm + i], h))
        if head == "acm" and labelled[warm + i]:
            rows, labels = memory(h)
            found, apart = nearest(x[warm + i], rows, ks[-1], metric)
            for k in ks:
                guess = vote([labels[row] for row in found[:k]], apart[:k], ties="smallest")
                own[k].append(guess == y[warm + i])
    if "tested_at" in more:
        return online, [[predict(query, at) for query in test_x] for at in more["tested_at"]]
    return online, [predict(query, len(x) - warm) for query in test_x]


def held(slots, labelled):
    """For each count of rows that have passed, those in memory. Labelled rows take `slots`."""
    memory, after, waiting = {}, [[]], iter(slots)
    for row, has_label in enumerate(labelled):
        if has_label and (slot := next(waiting)) >= 0:
            memory[slot] = row
        after.append(sorted(memory.values()))
    return after


def retention(predictions, y, test_y, points, ends, test_tasks):
    """`predictions[t]` are those for the test rows at point t. `y` is the stream in its order."""

    def accuracy(t, rows):
        hits = [predictions[t][row] == test_y[row] for row in rows]
        return sum(hits) / len(hits) if hits else None

    def mean(values):
        values = [value for value in values if value is not None]
        return sum(values) / len(values) if values else None

    every, n = range(len(test_y)), len(ends)
    seen = {t: accuracy(t, [i for i in every if test_y[i] in y[:t]]) for t in (*points, *ends)}
    R = [[accuracy(t, [r for r in every if test_tasks[r] == i]) for i in range(n)] for t in ends]
    earlier = [i for i in range(n - 1) if R[0][i] is not None]
    classes = [[r for r in every if test_y[r] == label] for label in set(test_y)]
    by_class = [[accuracy(t, rows) for t in ends] for rows in classes]
    return {
        "class_forgetting": mean(max(a[:-1]) - a[-1] for a in by_class if any(a[:-1])),
        "rows": list(points),
        "all": [accuracy(t, every) for t in points],
        "seen": [seen[t] for t in points],
        "tasks": R or None,
        "A_last": seen[len(y)],
        "A_avg": mean(seen[t] for t in ends),
        "A_auc": mean(seen[t] for t in points),
        "forgetting": mean(max(R[j][i] for j in range(i, n - 1)) - R[-1][i] for i in earlier),
        "backward_transfer": mean(R[-1][i] - R[i][i] for i in earlier),
    }
