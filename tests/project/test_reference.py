"""The generators of config.yaml and of the API reference."""

from pathlib import Path

import torch
import yaml

from scripts.api_reference import entry_blocks
from scripts.write_reference import config_lines
from simclr.config.layers import fields_of, from_config, load_settings
from simclr.config.schema import PretrainSettings


def test_the_config_starts_with_the_main_settings_and_loads_to_the_defaults():
    text = "\n".join(config_lines())
    Path("config.yaml").write_text(text, encoding="utf-8")
    layer = from_config("config.yaml")  # which refuses a key that appears twice
    assert set(layer) == set(dict(fields_of(PretrainSettings)))
    assert load_settings(PretrainSettings, [layer]) == PretrainSettings()
    first = yaml.safe_load(text.partition("All other settings")[0])
    assert len(first) == 12 and first["loss.temperature"] == PretrainSettings().loss.temperature


class Scale(torch.nn.Module):
    """Multiplies by `factor`.

    Args:
        by: The number, which may be
            negative: that flips signs.

    Example:
        >>> Scale(2)
    """

    def __init__(self, by: "int | float" = 1, *, exact: bool = False) -> None:
        super().__init__()

    @property
    def factor(self) -> float:
        """The number."""

    @torch.no_grad()
    def undo(self, *values: float) -> float:
        """Divides.

        Returns:
            The quotient.
        """

    def helper(self):
        """Only for the package's own use."""


def test_an_entry_has_the_signature_the_sections_and_only_the_documented_methods():
    assert list(entry_blocks("toy.Scale", Scale)) == [
        "## `toy.Scale`",
        "```python\nclass toy.Scale(by: int | float = 1, *, exact: bool = False)\n```",
        "Multiplies by `factor`.",
        "**Args**\n\n- `by`: The number, which may be negative: that flips signs.",
        "**Example**\n\n```pycon\n>>> Scale(2)\n```",
        "### `Scale.factor`",
        "The number.",
        "### `Scale.undo`",
        "```python\nundo(*values: float) -> float\n```",
        "Divides.",
        "**Returns**\n\nThe quotient.",
    ]
