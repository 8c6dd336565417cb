"""Resolves the cells of a list to image files, even if it was written on another computer."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from urllib.parse import unquote

from simclr.io.console import some
from simclr.io.errors import UserError
from simclr.io.files import unescape_formula

_ABSOLUTE = re.compile(r"(\w+:|~)?/")
# The `.0` that pandas appends to a numeric id, and the prefix that Label Studio gives uploads.
_ADDED = re.compile(r"(?<=\d)\.0$|(?<=/)[0-9a-f]{8}-(?=[^/]*$)")
_URL = re.compile(r"\w\w+://|/.*\?\w+=")


class Finder:
    """Resolves paths, URLs and ids to paths under one root folder."""

    def __init__(
        self,
        is_file: Callable[[str], bool],
        list_folder: Callable[[str], Iterable[str]],
        list_all: Callable[[], Iterable[str]],
        suffixes: tuple[str, ...],
    ) -> None:
        self._is_file, self._list_folder, self._list_all = is_file, cache(list_folder), list_all
        self.suffixes = suffixes
        self.searches = False  # whether to search the whole root for a path that is not found
        self._stems: dict[str, dict[str, list[str]]] = {}
        self._found_for: dict[str, str] = {}

    @classmethod
    def among(cls, names: Sequence[str], suffixes: tuple[str, ...]) -> "Finder":
        """Returns a finder that searches the given relative paths instead of the disk."""
        by_folder = defaultdict[str, list[str]](list)
        for name in names:
            folder, slash, file = name.rpartition("/")
            by_folder[folder + slash].append(file)
        return cls(set(names).__contains__, by_folder.__getitem__, lambda: names, suffixes)

    def path_score(self, cell: str) -> float:
        """Scores 2 for an existing file, 1.5 for an absolute image path, 1 for a relative one."""
        if self._is_file(path := self._path(cell)):
            return 2
        if not path.lower().endswith(self.suffixes):
            return 0
        return 1.5 if _ABSOLUTE.match(path) else 1

    def id_score(self, cell: str) -> float:
        """Scores 2 for the path of an existing image without its extension, and otherwise 0."""
        return 2 if self._with_extension(self._path(cell)) else 0

    def is_named_in(self, text: str) -> bool:
        """Whether the first lines of a text name any image, in whatever format."""
        return any(self._search(self._path(cell)) for cell in first_cells(text))

    def name(self, cell: str) -> str:
        """Returns the image's path from the root, or the cell's path if no image matches."""
        path = self._path(cell)
        if not path.lower().endswith(self.suffixes):
            found = [path] if self._is_file(path) else self._with_extension(path)
        elif self.searches or (_ABSOLUTE.match(path) and not self._list_folder(_folder(path))):
            found = [path] if self._is_file(path) else self._search(path)
        else:
            return path
        if len(found) > 1:
            raise UserError(
                f"{cell} may mean {' or '.join(found[:3])}. Give its folder and its extension, or "
                "set dataset.root to the right folder."
            )
        if found and _folder(self._found_for.setdefault(found[0], path)) != _folder(path):
            raise UserError(
                f"{some([self._found_for[found[0]], path])} would both be {found[0]}. Set "
                "dataset.root to the folder that holds them both."
            )
        return found[0] if found else path

    def _path(self, cell: str) -> str:
        if (written := unescape_formula(cell)) != cell and not self._is_file(cell):
            cell = written
        if _URL.match(cell) and not self._is_file(cell):
            pieces = map(unquote, re.split(r"[?&#]\w*=?", cell))
            cell = next((piece for piece in pieces if piece.lower().endswith(self.suffixes)), cell)
        path = cell.replace("\\", "/").removeprefix("./")
        if path.isascii():
            return path
        # macOS and other systems compose accents differently.
        spellings = (path, _composed(path), unicodedata.normalize("NFD", path))
        return next(filter(self._is_file, spellings), path)

    def _with_extension(self, path: str) -> list[str]:
        if (folder := _folder(path)) not in self._stems:
            stems = self._stems[folder] = defaultdict(list)
            for file in sorted(self._list_folder(folder)):
                if file.lower().endswith(self.suffixes):
                    stems[_composed(file.rpartition(".")[0])].append(folder + file)
        found = self._stems[folder].get(_composed(path.removeprefix(folder)), [])
        return self._search(path) if self.searches and not found else found

    def _search(self, path: str) -> list[str]:
        """Returns the images whose paths share the longest ending with `path`."""
        by_ending, folders = self._index
        parts = _composed(path).split("/")
        for start in range(len(parts)):
            if found := by_ending.get(ending := "/".join(parts[start:])):
                if ending in found:
                    return [ending]
                # A missing cat/5.jpg must not resolve to dog/5.jpg.
                is_missing = start and (len(found) > 1 or parts[start - 1] in folders)
                return [] if is_missing else found
        return self._search(own) if (own := _ADDED.sub("", path)) != path else []

    @cached_property
    def _index(self) -> tuple[dict[str, list[str]], set[str]]:
        """Maps each ending of a path, with or without extension, to images; and lists folders."""
        by_ending, folders = defaultdict[str, list[str]](list), set[str]()
        for name in self._list_all():
            if name.lower().endswith(self.suffixes):
                parts = _composed(name).split("/")
                folders.update(parts[:-1])
                for ending in ("/".join(parts[start:]) for start in range(len(parts))):
                    by_ending[ending].append(name)
                    by_ending[ending.rpartition(".")[0]].append(name)
        return by_ending, folders


def first_cells(text: str) -> set[str]:
    """Returns the possible cells of a text's first lines, trying every delimiter."""
    lines, delimiters = text[:20_000].splitlines(), ('[,;\t|"]', '[,;\t|" ]')
    return {cell.strip() for line in lines for each in delimiters for cell in re.split(each, line)}


def _folder(path: str) -> str:
    return path[: path.rfind("/") + 1]


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)
