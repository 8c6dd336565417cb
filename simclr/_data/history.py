"""The images that some weights have seen, known by content, whatever path or source names them."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

_STORED = "<i8"


def digests_of(facts: np.ndarray) -> np.ndarray:
    """[N, 2]: the digest of each image's file, and that of its pixels."""
    return np.stack([facts["digest"], facts["pixels"]], axis=1).astype(np.int64)


def is_among(contents: np.ndarray, known: np.ndarray) -> np.ndarray:
    """For each image, whether either of its digests is known."""
    return np.asarray(np.isin(contents, known).any(axis=1))


def _nothing() -> np.ndarray:
    return np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class History:
    """Digests, with those of every run that the weights descend from."""

    fitted_on: np.ndarray = field(default_factory=_nothing)  # with labels
    pretrained_on: np.ndarray = field(default_factory=_nothing)

    def __or__(self, other: "History") -> "History":
        return History(
            np.union1d(self.fitted_on, other.fitted_on),
            np.union1d(self.pretrained_on, other.pretrained_on),
        )

    def to_content(self) -> dict[str, str]:
        """As text, which the metadata of any export can hold."""
        return {
            name: base64.b64encode(digests.astype(_STORED).tobytes()).decode()
            for name, digests in vars(self).items()
        }

    @classmethod
    def from_content(cls, content: Mapping[str, str]) -> "History":
        return cls(**{k: np.frombuffer(base64.b64decode(v), _STORED) for k, v in content.items()})
