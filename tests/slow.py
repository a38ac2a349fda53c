"""Plain loops, written from the definitions, for the product to be compared with."""

import math

import numpy as np

f32 = np.float32


def iou(a, b, extra=0):
    width = min(a[2], b[2]) - max(a[0], b[0]) + extra
    height = min(a[3], b[3]) - max(a[1], b[1]) + extra
    shared = max(width, 0) * max(height, 0)
    areas = sum((box[2] - box[0] + extra) * (box[3] - box[1] + extra) for box in (a, b))
    return shared / (areas - shared) if shared else 0


def nms(boxes, scores, threshold, extra=0, limit=None):
    kept = []
    for index in sorted(range(len(boxes)), key=lambda i: -scores[i]):
        if len(kept) != limit and all(
            iou(boxes[index], boxes[other], extra) <= threshold for other in kept
        ):
            kept.append(index)
    return kept


def decode(box, delta, extra=0):
    width, height = box[2] - box[0] + extra, box[3] - box[1] + extra
    x, y = box[0] + width / 2 + delta[0] * width, box[1] + height / 2 + delta[1] * height
    width, height = width * math.exp(delta[2]), height * math.exp(delta[3])
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def clip(box, width, height):
    return [
        min(max(value, 0), limit) for value, limit in zip(box, (width, height) * 2, strict=True)
    ]


def _grid(value_at, size):
    return np.array([[value_at(i, j) for j in range(size)] for i in range(size)]).transpose(2, 0, 1)


def _reduce(maps, rows, columns, how):
    window = maps[:, max(rows[0], 0) : max(rows[1], 0), max(columns[0], 0) : max(columns[1], 0)]
    return how(window, axis=(1, 2)) if window.size else np.zeros(len(maps))


def _between(maps, y, x):
    top, left = int(y), int(x)
    bottom, right = min(top + 1, maps.shape[1] - 1), min(left + 1, maps.shape[2] - 1)
    upper, lower = (
        maps[:, row, left] * (1 - x + left) + maps[:, row, right] * (x - left)
        for row in (top, bottom)
    )
    return upper * (1 - y + top) + lower * (y - top)


def roi_pool(maps, cells, size=7, how=np.max):
    """`maps` is (C, H, W) and `cells` a box measured in cells, here and below."""
    x1, y1, x2, y2 = (int(math.copysign(math.floor(abs(float(v)) + 0.5), v)) for v in cells)

    def span(first, last, i):
        step = f32(max(last - first + 1, 1)) / f32(size)
        return first + math.floor(f32(i) * step), first + math.ceil(f32(i + 1) * step)

    return _grid(lambda i, j: _reduce(maps, span(y1, y2, i), span(x1, x2, j), how), size)


def average(maps, cells, size=7):
    return roi_pool(maps, cells, size, np.mean)


def keras_max(maps, cells, size=7):
    x1, y1, x2, y2 = map(f32, cells)

    def span(low, high, i):
        step = (high - low) / f32(size)
        start = low + f32(i) * step
        return int(start), max(int(start + step), int(start) + 1)

    return _grid(lambda i, j: _reduce(maps, span(y1, y2, i), span(x1, x2, j), np.max), size)


def keras_resize(maps, cells, size=7):
    x1, y1, x2, y2 = map(f32, cells)
    x, y = min(max(int(x1), 0), maps.shape[2] - 1), min(max(int(y1), 0), maps.shape[1] - 1)
    part = maps[:, y : y + max(int(y2 - y1), 1), x : x + max(int(x2 - x1), 1)]
    return _grid(
        lambda i, j: _between(part, i * part.shape[1] / size, j * part.shape[2] / size), size
    )


def crop(maps, cells, size=7):
    x1, y1, x2, y2 = map(float, cells)

    def sample(i, j):
        y, x = y1 + i * (y2 - y1) / (2 * size - 1), x1 + j * (x2 - x1) / (2 * size - 1)
        inside = 0 <= y <= maps.shape[1] - 1 and 0 <= x <= maps.shape[2] - 1
        return _between(maps, y, x) if inside else np.zeros(len(maps))

    return _grid(sample, 2 * size).reshape(len(maps), size, 2, size, 2).max((2, 4))


def corner_align(maps, cells, size=7):
    x1, y1, x2, y2 = map(float, cells)
    _, height, width = maps.shape

    def sample(i, j):
        y, x = y1 + i * (y2 - y1 + 1) / size, x1 + j * (x2 - x1 + 1) / size
        if not (0 <= y < height and 0 <= x < width):
            return np.zeros(len(maps))
        top, left = min(int(y), height - 2), min(int(x), width - 2)
        return (
            maps[:, top : top + 2, left : left + 2]
            @ [1 - x + left, x - left]
            @ [1 - y + top, y - top]
        )

    points = _grid(sample, size + 1)
    return (points[:, 1:, 1:] + points[:, 1:, :-1] + points[:, :-1, 1:] + points[:, :-1, :-1]) / 4
