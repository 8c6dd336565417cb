"""A list in which a reader collects the notes that it returns."""

from simclr.io.console import Note


class Notes(list[Note]):
    def add(self, text: str) -> None:
        self.append(Note(text))

    def warn(self, text: str) -> None:
        self.append(Note(text, is_warning=True))
