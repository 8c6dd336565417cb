"""Records which images a model was trained on, by content, so that scores can exclude them.

Digests identify exact copies, and sketches near-copies. A sketch holds only the signs of a
signature, so the image cannot be recovered from it. There are no pixels to confirm a match, so it
must be much closer than distinct images of either data set are.
"""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from simclr.data.signatures import FREQUENCIES, orientations

# A sketch is this many int64 words: the file's digest, the match threshold in millionths, then a
# bit mask of the positive coefficients and one of the negative ones.
WORDS = 2 + 2 * FREQUENCIES**2 // 64
_MIN_AMPLITUDE = 2  # out of 127; the sign of a smaller coefficient is noise
_MIN_THRESHOLD, _MAX_THRESHOLD = 0.005, 0.1  # as fractions of the signs that differ
_SAMPLE = 1000  # the number of images from which the threshold is estimated
_HASH_TABLES = 16
_STORED = "<i8"  # the dtype in weight files
_NO_DIGESTS, _NO_SKETCHES = np.empty(0, np.int64), np.empty((0, WORDS), np.int64)


def is_among(digests: np.ndarray, known: np.ndarray) -> np.ndarray:
    """For each image, whether either of its digests is known."""
    return np.asarray(np.isin(digests, known).any(axis=1))


@dataclass(frozen=True, eq=False)
class History:
    """The images that a model was trained on, including those of the runs that it started from."""

    # Digests of the images seen with labels and without, and sketches of those seen with labels.
    fitted_on: np.ndarray = field(default_factory=_NO_DIGESTS.copy)
    pretrained_on: np.ndarray = field(default_factory=_NO_DIGESTS.copy)
    fitted_sketches: np.ndarray = field(default_factory=_NO_SKETCHES.copy)

    def __or__(self, other: "History") -> "History":
        return History(
            np.union1d(self.fitted_on, other.fitted_on),
            np.union1d(self.pretrained_on, other.pretrained_on),
            np.unique(np.concatenate([self.fitted_sketches, other.fitted_sketches]), axis=0),
        )

    def to_content(self) -> dict[str, str]:
        """Returns the history as a weight file stores it: each array as base64 text."""
        return {
            name: base64.b64encode(words.astype(_STORED).tobytes()).decode()
            for name, words in vars(self).items()
        }

    @classmethod
    def from_content(cls, content: Mapping[str, str]) -> "History":
        found = {k: np.frombuffer(base64.b64decode(v), _STORED) for k, v in content.items()}
        sketches = found.pop("fitted_sketches", _NO_SKETCHES).reshape(-1, WORDS)
        return cls(**found, fitted_sketches=sketches)


def sketches_of(digests: np.ndarray, signatures: np.ndarray, families: np.ndarray) -> np.ndarray:
    """Computes sketches [N, WORDS] for all the images of a data set, which share one threshold."""
    signs = np.sign(signatures) * (np.abs(signatures) >= _MIN_AMPLITUDE)
    distinct = signs[np.unique(families)]
    sample = np.arange(0, len(distinct), 1 + len(distinct) // _SAMPLE)
    distances, _ = _nearest(distinct[sample], distinct, sample)
    # Half the distance within which 1% of the distinct images have a neighbour.
    threshold = min(_MAX_THRESHOLD, 0.5 * np.quantile(distances, 0.01, method="lower"))
    if threshold < _MIN_THRESHOLD:  # the images are too alike, such as parts on a production line
        threshold = 0
    planes = np.stack([signs > 0, signs < 0], axis=1).reshape(len(signs), -1)
    bits = np.packbits(planes, axis=1).view("<i8")
    return np.column_stack([digests, np.full(len(signs), round(1e6 * threshold)), bits])


def resembles(sketches: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Whether each image is a near-copy of a known one that is not itself among the images."""
    known = known[~np.isin(known[:, 0], sketches[:, 0])]  # the families already cover the rest
    if not len(known):
        return np.zeros(len(sketches), bool)
    distances, indices = _nearest(_signs_in(sketches), _signs_in(known), np.full(len(sketches), -1))
    return np.asarray(1e6 * distances < np.minimum(sketches[:, 1], known[indices, 1]))


def _signs_in(sketches: np.ndarray) -> np.ndarray:
    bits = np.unpackbits(sketches[:, 2:].astype("<i8", order="C").view(np.uint8), axis=1)
    planes = bits.view(np.int8).reshape(len(sketches), 2, FREQUENCIES, FREQUENCIES)
    return planes[:, 0] - planes[:, 1]


def _nearest(
    queries: np.ndarray, known: np.ndarray, own_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Finds the distance and index of each query's nearest known sketch, in any orientation.

    This is locality-sensitive hashing: the sketches are sorted by several random subsets of their
    bits, and only a query's neighbours in those orders are compared. `own_indices` are skipped.
    """
    known = known.reshape(len(known), -1)
    known_keys, known_lengths = _keys(known), _lengths(known)
    orders = known_keys.argsort(axis=1, kind="stable")
    sorted_keys = np.take_along_axis(known_keys, orders, axis=1)
    best, indices = np.zeros(len(queries)), np.zeros(len(queries), np.int64)
    for turned in orientations(queries):
        lengths = _lengths(turned)
        for keys, theirs, order in zip(_keys(turned), sorted_keys, orders, strict=True):
            after = np.searchsorted(theirs, keys)
            beside = after + (order[after % len(order)] == own_indices)
            for found in (order[after - 1], order[beside % len(order)]):
                dots = (turned * known[found]).sum(axis=1, dtype=np.int16)
                cosines = dots / (lengths * known_lengths[found]) * (found != own_indices)
                best, indices = np.maximum(best, cosines), np.where(cosines > best, found, indices)
    return (1 - best.clip(max=1)) / 2, indices


def _keys(signs: np.ndarray) -> np.ndarray:
    """Hash keys [_HASH_TABLES, N], each made of 32 signs chosen at random with a fixed seed."""
    chosen = np.random.default_rng(0).integers(1, signs.shape[1], _HASH_TABLES * 32)
    return np.packbits(signs.take(chosen, axis=1) > 0, axis=1).view(">u4").T.astype(np.uint32)


def _lengths(signs: np.ndarray) -> np.ndarray:
    return np.sqrt(np.count_nonzero(signs, axis=1).clip(min=1))
