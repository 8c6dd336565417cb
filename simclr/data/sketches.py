"""Sketches: what a saved model keeps of an image, to know its near-copies in other data.

A sketch holds only the signs of a signature, and is no picture. With no pixels to confirm it, a
match must be much closer than the different images of either data set come to each other.
"""

import numpy as np

from simclr.data.signatures import FREQUENCIES, orientations

# int64 words: the file's digest, the reach in millionths, then bits for positive and negative.
WORDS = 2 + 2 * FREQUENCIES**2 // 64
_LEAST_AMPLITUDE = 2  # of 127; a smaller one's sign is noise
_SHORTEST_REACH, _LONGEST_REACH = 0.005, 0.1  # as shares of signs that differ
_GAP, _CLOSEST_SHARE, _SAMPLE = 0.5, 0.01, 1000
_KEYS = 16


def sketches_of(digests: np.ndarray, signatures: np.ndarray, families: np.ndarray) -> np.ndarray:
    """[N, WORDS] for all the images of a source, which set the reach together."""
    signs = np.sign(signatures) * (np.abs(signatures) >= _LEAST_AMPLITUDE)
    distinct = signs[np.unique(families)]
    sample = np.arange(0, len(distinct), 1 + len(distinct) // _SAMPLE)
    distances, _ = _nearest(distinct[sample], distinct, sample)
    reach = min(_LONGEST_REACH, _GAP * np.quantile(distances, _CLOSEST_SHARE, method="lower"))
    if reach < _SHORTEST_REACH:  # such as parts on a line, which their signs cannot tell apart
        reach = 0
    planes = np.stack([signs > 0, signs < 0], axis=1).reshape(len(signs), -1)
    bits = np.packbits(planes, axis=1).view("<i8")
    return np.column_stack([digests, np.full(len(signs), round(1e6 * reach)), bits])


def resembles(sketches: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Whether each image is a near-copy of a known one that is not itself among the images."""
    known = known[~np.isin(known[:, 0], sketches[:, 0])]  # for the others, pixels have decided
    if not len(known):
        return np.zeros(len(sketches), bool)
    distances, places = _nearest(_signs_in(sketches), _signs_in(known), np.full(len(sketches), -1))
    return np.asarray(1e6 * distances < np.minimum(sketches[:, 1], known[places, 1]))


def _signs_in(sketches: np.ndarray) -> np.ndarray:
    bits = np.unpackbits(sketches[:, 2:].astype("<i8", order="C").view(np.uint8), axis=1)
    planes = bits.view(np.int8).reshape(len(sketches), 2, FREQUENCIES, FREQUENCIES)
    return planes[:, 0] - planes[:, 1]


def _nearest(
    queries: np.ndarray, known: np.ndarray, own_places: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The distance to each query's nearest other signs, in any orientation, and their place.

    Signs are sorted by several runs of their bits. A near-copy comes next to it in some of them.
    """
    known = known.reshape(len(known), -1)
    known_keys, known_lengths = _keys(known), _lengths(known)
    orders = known_keys.argsort(axis=1, kind="stable")
    sorted_keys = np.take_along_axis(known_keys, orders, axis=1)
    best, places = np.zeros(len(queries)), np.zeros(len(queries), np.int64)
    for turned in orientations(queries):
        lengths = _lengths(turned)
        for keys, theirs, order in zip(_keys(turned), sorted_keys, orders, strict=True):
            after = np.searchsorted(theirs, keys)
            beside = after + (order[after % len(order)] == own_places)
            for found in (order[after - 1], order[beside % len(order)]):
                dots = (turned * known[found]).sum(axis=1, dtype=np.int16)
                cosines = dots / (lengths * known_lengths[found]) * (found != own_places)
                best, places = np.maximum(best, cosines), np.where(cosines > best, found, places)
    return (1 - best.clip(max=1)) / 2, places


def _keys(signs: np.ndarray) -> np.ndarray:
    """[_KEYS, N] numbers of 32 bits, each from a fixed random choice of the frequencies."""
    chosen = np.random.default_rng(0).integers(1, signs.shape[1], _KEYS * 32)
    return np.packbits(signs.take(chosen, axis=1) > 0, axis=1).view(">u4").T.astype(np.uint32)


def _lengths(signs: np.ndarray) -> np.ndarray:
    return np.sqrt(np.count_nonzero(signs, axis=1).clip(min=1))
