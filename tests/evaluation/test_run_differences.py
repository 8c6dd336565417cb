"""A comparison of several runs shows the training settings in which they differ."""

from support import TINY

import simclr
from feature_eval.probing.run_differences import differing_settings, print_differing_settings
from simclr.config.dataset import DatasetSettings
from simclr.training.inputs import EncoderSource


def test_only_the_training_settings_that_differ_are_shown(shapes, public, capsys):
    common = {"data": shapes, "max_steps": 1, "monitor": {"enabled": False}}
    simclr.pretrain(TINY, out="a", **common)
    machine = {"log_every_n_steps": 3, "dataset": {"cache_gb": 1}}
    simclr.pretrain(TINY, out="b", seed=4, loss={"temperature": 0.5}, **common, **machine)
    a, b, other = (EncoderSource.open(str(x), DatasetSettings()) for x in ("a", "b", public))
    found = differing_settings([a, other, b])
    assert found == {"seed": {"a": 0, "b": 4}, "loss.temperature": {"a": 0.15, "b": 0.5}}
    capsys.readouterr()
    print_differing_settings(found)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert rows == [["a", "b"], ["seed", "0", "4"], ["loss.temperature", "0.15", "0.5"]]
    print_differing_settings(differing_settings([a, a, other]))
    assert capsys.readouterr().out == ""
