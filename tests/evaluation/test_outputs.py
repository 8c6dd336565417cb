"""A command holds its output from start to end, and can run again after any failure."""

import errno
import os
import shutil
import threading
from pathlib import Path

import pytest
from support import call, events, patterns, refusal, results, write_classes

import simclr
from feature_eval import linear_probe
from feature_eval.prediction.predictor import Predictor
from simclr.features import EncoderFeatures
from simclr.io.errors import UserError

BARE = "baselines=false"
# Each command's arguments, and the file that it writes last.
COMMANDS = {
    "linear": (("--out", "new/out", BARE, "solver=lda"), "results.json"),
    "knn": (("--out", "new/out", BARE), "results.json"),
    "extract": (("--out", "new/out", "format=npy"), "all.csv"),
    "predict": (("--out", "new/out.csv"), "out.csv"),
    "pick": (("--out", "new/out.csv", "dataset.labels=none", "count=4"), "out.csv"),
    "similar": (("--out", "new/out.csv"), "out.csv"),
}


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("few"), 6, seed=7)


@pytest.fixture(scope="module")
def probe(tmp_path_factory, run, shapes):
    out = tmp_path_factory.mktemp("probe")
    return linear_probe(run, shapes, out=out, baselines=False, solver="lda")["out"]


def listing(folder="."):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*"))


def before_writing(patch, name, action):
    """Calls `action` just before a file of this name would get its place."""
    rename = Path.replace

    def interrupted(draft, target):
        if Path(target).name == name:
            action()
        return rename(draft, target)

    patch.setattr(Path, "replace", interrupted)


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_second_command_with_the_same_output_is_refused(name, probe, few, monkeypatch, capsys):
    words = (f"feature_eval.{name}", "--ckpt", probe, "--data", few, *COMMANDS[name][0])
    owner, method = (Predictor, "write") if name == "predict" else (EncoderFeatures, "__init__")
    original, refusals = getattr(owner, method), []

    def meanwhile(*arguments):
        monkeypatch.setattr(owner, method, original)
        refusals.append(refusal(capsys, *words))
        return original(*arguments)

    monkeypatch.setattr(owner, method, meanwhile)
    assert call(*words) == 0 and "another process is writing" in refusals[0]
    written = listing()
    hidden = [x for x in written if "/." in x]
    markers = ["new/.out.png.simclr-output"] if name == "pick" else []
    assert hidden == (["new/out/.simclr-output"] if "new/out" in words else markers)
    assert "already exists" in refusal(capsys, *words) and listing() == written


@pytest.mark.parametrize("name", ["linear", "extract", "pick"])
@pytest.mark.slow
def test_a_command_runs_again_after_a_full_disk_or_a_kill(name, probe, few, monkeypatch, capsys):
    arguments, last = COMMANDS[name]
    words = (f"feature_eval.{name}", "--ckpt", probe, "--data", few, *arguments)

    def fail():
        shutil.copytree("new", "killed")  # what a kill at this moment would leave
        fill_the_disk()

    with monkeypatch.context() as patch:
        before_writing(patch, last, fail)
        assert "No space left" in refusal(capsys, *words)
    assert os.listdir() == ["killed"]
    assert call(*words) == 0
    expected = listing("new")
    shutil.rmtree("new")
    Path("killed").rename("new")
    Path("new/notes.txt").write_text("mine")
    assert call(*words) == 0 and listing("new") == sorted([*expected, "notes.txt"])


def test_the_users_folder_is_neither_marked_nor_changed(run, few, capsys):
    Path("mine").mkdir()
    Path("mine/model.pt").write_text("mine")
    words = ("feature_eval.linear", "--ckpt", run, "--data", few, "--out", "mine", BARE)
    words += ("weight_decays=[1,0.1]",)
    assert "model.pt already exists" in refusal(capsys, *words)
    assert listing() == ["mine", "mine/model.pt"]
    Path("mine/model.pt").rename("mine/old.pt")
    assert call(*words) == 0 and not list(Path("mine").glob(".*"))
    assert Path("mine/old.pt").read_text() == "mine" and events("mine").Tags()["scalars"]


def test_heat_maps_of_a_failed_command_are_removed(probe, few, monkeypatch, capsys):
    words = ("feature_eval.predict", "--ckpt", probe, "--data", few, "--out", "p.csv")
    words += ("explain=why", "level=group", "dataset.groups=folder")
    with monkeypatch.context() as patch:
        before_writing(patch, "p.csv", fill_the_disk)
        assert "No space left" in refusal(capsys, *words) and not listing()
    assert call(*words) == 0
    assert len(list(Path("why").rglob("*.png"))) == 18 and Path("why/.simclr-output").exists()


def test_probes_in_two_threads_keep_their_own_folders_and_caveats(run, few):
    shutil.copytree(run, "run", ignore=shutil.ignore_patterns("eval"))
    write_classes("damaged", 8, seed=8)
    Path("damaged/bars/broken.png").write_text("x")
    quick = {"baselines": False, "solver": "lda"}
    other = threading.Thread(target=linear_probe, args=("run", "damaged"), kwargs=quick)

    labels = [0, 1] * 8
    images = patterns(labels)

    class Waiting:
        def __len__(self):
            return len(images)

        def __getitem__(self, row):
            if not other.ident:
                other.start()
                other.join()
            return images[row]

    ours = linear_probe("run", (Waiting(), labels), **quick)
    assert (ours["out"], ours["classes"]) == ("run/eval/linear", ["0", "1"])
    assert "broken.png" in str(results("run/eval/linear-2")["caveats"])
    assert "broken.png" not in str(ours["caveats"])


def test_a_full_feature_cache_names_its_remedy(run, few, own_cache, monkeypatch):
    write = Path.write_bytes
    monkeypatch.setattr(
        Path, "write_bytes", lambda x, y: fill_the_disk() if ".piece" in x.name else write(x, y)
    )
    with pytest.raises(UserError, match=r"No space left.*XDG_CACHE_HOME"):
        linear_probe(run, few, out="out")
    assert not Path("out").exists()


def test_a_network_with_a_projection_head_is_told_to_give_its_backbone(few):
    with pytest.raises(UserError, match=r"\.backbone"):
        linear_probe(simclr.ResNetSimCLR("resnet_small", width=8), few, out="out")
