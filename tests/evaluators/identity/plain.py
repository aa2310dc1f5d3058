"""The protocols as plain loops with full sorts, and synthetic people to score."""

import numpy as np


def people(seed, queries=40, gallery=300, dim=12, identities=15, cameras=3, noise=1.0):
    rng = np.random.default_rng(seed)
    centres, arrays = rng.normal(size=(identities + 1, dim)), {}
    for side, rows in (("query", queries), ("gallery", gallery)):
        labels = rng.integers(-1 if side == "gallery" else 0, identities, rows)
        features = centres[labels] + noise * rng.normal(size=(rows, dim))
        arrays[f"{side}_f"], arrays[f"{side}_label"] = features.astype(np.float32), labels
        arrays[f"{side}_cam"] = rng.integers(cameras, size=rows)
    return arrays


def unit(rows):
    lengths = np.linalg.norm(rows := np.asarray(rows, np.float64), axis=-1, keepdims=True)
    return rows / np.where(lengths > 0, lengths, 1)


def distances(row, rows, metric):
    if metric == "cosine":
        return 1 - (unit(rows) * unit(row)).sum(1)
    return np.square(np.asarray(rows, np.float64) - row).sum(1)


def retrieval(arrays, metric="euclidean", ap="plain", tie=lambda is_match: 0):
    found, labels = [], arrays["gallery_label"]
    for q, label in enumerate(arrays["query_label"]):
        if "distmat" in arrays:
            far = arrays["distmat"][q]
        else:
            far = distances(arrays["query_f"][q], arrays["gallery_f"], metric)
        kept = labels != -1
        if "query_cam" in arrays:
            kept &= (labels != label) | (arrays["gallery_cam"] != arrays["query_cam"][q])
        order = sorted(np.flatnonzero(kept), key=lambda g: (far[g], tie(labels[g] == label)))
        if ranks := [rank for rank, g in enumerate(order, 1) if labels[g] == label]:
            terms = [i / r for i, r in enumerate(ranks, 1)]
            if ap == "trapezoid":
                terms += [(i - 1) / (r - 1) if r > 1 else 1 for i, r in enumerate(ranks, 1)]
            tops = [ranks[0] <= k for k in (1, 5, 10)]
            found.append([*tops, np.mean(terms), len(ranks) / ranks[-1]])
    names = "top1", "top5", "top10", "mAP", "mINP"
    scores = dict(zip(names, 100 * np.mean(found, 0), strict=True))
    return scores | {"queries": len(found), "skipped": len(arrays["query_label"]) - len(found)}


def centre_top1(probes, labels, gallery, gallery_labels, own_rows, metric):
    gallery, hits = unit(gallery) if metric == "cosine" else gallery.astype(np.float64), []
    for probe, label, own in zip(probes, labels, own_rows, strict=True):
        others = (np.arange(len(gallery)) != own) & (gallery_labels != -1)
        classes = list(dict.fromkeys(gallery_labels[others]))
        if label in classes:
            means = [gallery[others & (gallery_labels == c)].mean(0) for c in classes]
            hits.append(classes[distances(probe, means, metric).argmin()] == label)
    return 100 * np.mean(hits), len(hits)


def megaface(probes, labels, others, rank, metric):
    hits = []
    for i, probe in enumerate(probes):
        bar = np.append(np.sort(distances(probe, others, metric)), [np.inf] * rank)[rank - 1]
        mates = (labels == labels[i]) & (np.arange(len(probes)) != i)
        hits += list(distances(probe, probes[mates], metric) <= bar)
    return 100 * np.mean(hits)


def lfw(features, same, folds=10):
    far = np.square(unit(features[0::2]) - unit(features[1::2])).sum(1)
    thresholds, shares = np.arange(0, 4, 0.01), []
    for fold in np.array_split(np.arange(len(same)), folds):
        rest = np.setdiff1d(np.arange(len(same)), fold)
        best = thresholds[np.argmax([((far[rest] < t) == same[rest]).mean() for t in thresholds])]
        shares.append(100 * ((far[fold] < best) == same[fold]).mean())
    return np.mean(shares), np.std(shares), far
