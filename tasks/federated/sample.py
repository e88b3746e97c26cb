"""The built-in sample: the digits of a seven-segment display, shifted, faded and noisy."""

import numpy as np

from raytrain.engine.plan import derive_seed

from .data.readers.source import Part, Source

SIDE = 12
# Top, left, height and width of each segment, in a digit of 9 × 6 pixels.
SEGMENTS = {
    "a": (0, 1, 1, 4),
    "b": (1, 5, 3, 1),
    "c": (5, 5, 3, 1),
    "d": (8, 1, 1, 4),
    "e": (5, 0, 3, 1),
    "f": (1, 0, 3, 1),
    "g": (4, 1, 1, 4),
}
DIGITS = ("abcdef", "bc", "abdeg", "abcdg", "bcfg", "acdfg", "acdefg", "abc", "abcdefg", "abcdfg")


def draw(count: int, seed: int) -> Source:
    random = np.random.RandomState(derive_seed(seed, "sample") % 2**32)
    digits = random.permutation(count) % len(DIGITS)
    images = random.normal(40, 25, (count, SIDE, SIDE, 1)).astype(np.float32)
    for image, digit in zip(images, digits, strict=True):
        down, right, light = random.randint(1, 3), random.randint(2, 5), random.uniform(90, 200)
        for top, left, height, width in map(SEGMENTS.__getitem__, DIGITS[digit]):
            image[down + top :, right + left :][:height, :width] += light
    origins = [f"image {number}" for number in range(1, count + 1)]
    part = Part(images.clip(0, 255).astype(np.uint8), list(map(str, digits)), origins)
    return Source("the built-in synthetic sample of digits", {"train": part})
