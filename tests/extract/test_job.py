"""Killed, rerun, split into parts or misused, a job gives one clean run's store or one message."""

import errno
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from signal import SIGINT, SIGKILL, SIGTERM

import pytest
import timm
import torch

from extract import Settings, extract_features, worker
from extract.cli import main
from extract.plan import read_plan, write_plan
from stream import InputError, open_store, synthesise
from stream.runtime.atomic import claimed
from stream.runtime.formats import read_sealed, write_sealed
from tests.extract.pictures import SMALL, assert_same, write_pictures
from tests.test_project import COMMANDS, ROOT

pytestmark = pytest.mark.slow
SHARDED = "--shard-rows=8"


def files_of(store):
    return sorted(str(p.relative_to(store)) for p in Path(store).rglob("*") if p.is_file())


@pytest.fixture
def clean(extract, listing, tmp_path_factory):
    """The store of an undisturbed run, made once and then copied."""
    kept = tmp_path_factory.getbasetemp() / "clean-extraction"
    if not kept.exists():
        extract("list.csv", kept, SHARDED)
    shutil.copytree(kept, "clean")


@pytest.fixture
def arguments(small_options):
    return [
        *small_options,
        "--device=cpu",
        "--precision=float32",
        "--epochs=5",
        "--dim=16",
        SHARDED,
    ]


@pytest.fixture
def reads(monkeypatch):
    """The images that are read for their features."""
    seen, piece = [], worker.ImageWorker._piece

    def counted(self, unit, rows, *others):
        seen.extend(row.id for row in rows)
        return piece(self, unit, rows, *others)

    monkeypatch.setattr(worker.ImageWorker, "_piece", counted)
    return seen


def test_a_job_resumes_from_every_state_that_its_folder_passes_through(
    extract, listing, monkeypatch, reads
):
    """A copy made just before each rename or removal is what a kill at that moment leaves."""
    states = []

    def copying(change):
        def copied(*paths, **options):
            if Path("clean").exists():
                states.append(shutil.copytree("clean", f"state-{len(states)}"))
            return change(*paths, **options)

        return copied

    options = "--shard-rows=21", "--pretrain-share=0.5"
    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        extract("list.csv", "clean", *options)
    assert sorted(reads) == sorted(path for path, _ in listing)  # Each once, pretrain's too.
    assert len(states) > 20
    redone = []
    for state in states:
        if not Path(state, "manifest.json").exists():
            with pytest.raises(InputError, match="is incomplete"):
                open_store(state)
        reads.clear()
        extract("list.csv", state, *options)
        redone.append(len(reads))
        assert_same(state, "clean")
        assert files_of(state) == files_of("clean")
    assert redone == sorted(redone, reverse=True)
    assert {60, 39, 30, 0} <= set(redone)


SIGNALLED = """
import os, sys, time
from extract.cli import main

class Finalised:
    def __del__(self):
        os.kill(os.getpid(), number)
        time.sleep(600)

def watch(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("records/train-00002.json"):
        Finalised()
        time.sleep(600)

number = int(sys.argv.pop(1))
sys.addaudithook(watch)
main()
"""


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize(("number", "status"), [(SIGKILL, -9), (SIGTERM, 143), (SIGINT, 130)])
def test_a_real_signal_in_a_finaliser(extract, clean, arguments, number, status):
    command = [sys.executable, "-c", SIGNALLED, str(int(number)), "list.csv", "s", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == status
    assert "Traceback" not in result.stderr
    assert bool(list(Path("s").rglob("*.partial"))) == (number == SIGKILL)
    assert "2 of 7 shards are already done" in extract("list.csv", "s", SHARDED).stderr
    assert_same("s", "clean", 2e-3)
    assert files_of("s") == files_of("clean")


def test_three_parts_at_once_share_one_projector(extract, clean, arguments):
    command = [COMMANDS / "extract-features", "list.csv", "s", *arguments]
    parts = [
        subprocess.Popen([*command, f"--part={n}/3"], stderr=subprocess.PIPE, text=True)
        for n in (1, 2, 3)
    ]
    logs = "".join(part.communicate()[1] for part in parts)
    assert [part.returncode for part in parts] == [0, 0, 0], logs
    assert logs.count("held-out accuracy") == 1
    extract("list.csv", "s", SHARDED, "--finish")
    assert_same("s", "clean", 2e-3)


def test_parts_in_turn_and_what_is_missing_between_them(
    extract, clean, feature_store, reads, monkeypatch
):
    job = "list.csv", "s", SHARDED
    assert "holds no prepared job" in extract.error(*job, "--finish")
    extract(*job, "--prepare")
    assert len(reads) == 12
    assert Path("s/projector.safetensors").exists()
    extract(*job, "--part=1/3", "--batch=3", "--threads=1")
    extract(*job, "--part=0/3")
    missing = "pretrain-00001, train-00002, train-00005"
    assert f"3 of its 9 shards are missing ({missing})" in feature_store.error("info", "s")
    assert missing in extract.error(*job, "--finish")
    Path("f.csv").write_text("x,label\n1,2\n")
    assert "is incomplete" in feature_store.error("import", "s", "--features=f.csv")
    extract(*job, "--part=2/3")
    assert "not yet joined" in feature_store.error("verify", "s")
    assert len(reads) == 60
    next(Path("s/shards").glob("train-00001-*")).write_bytes(b"cut")
    Path("s/unfinished-job/records/test-00000.json").write_text("{")
    assert "(train-00001, test-00000)" in extract.error(*job, "--finish")
    extract(*job)
    assert "already complete" in extract(*job).stderr
    assert len(reads) == 60 + 8 + 6
    assert_same("s", "clean", 2e-3)
    assert "OK, 60 rows" in feature_store("verify", "s").stdout


def test_a_worker_for_each_device(extract, clean, monkeypatch):
    extract("list.csv", "s", SHARDED, "--prepare")
    monkeypatch.setattr("extract.job.devices_named", lambda name: ["cpu", "cpu"])
    extract("list.csv", "s", SHARDED)
    assert_same("s", "clean", 2e-3)


def test_a_worker_that_dies_is_named_and_the_job_resumes(extract, clean, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sys.executable", shutil.which("false"))
        patch.setattr("extract.job.devices_named", lambda name: ["cpu", "cpu"])
        message = extract.error("list.csv", "s", SHARDED)
    assert "worker on cpu died. Its process exited with status 1" in message
    extract("list.csv", "s", SHARDED)
    assert_same("s", "clean", 2e-3)


def test_a_workers_message_reaches_the_user(extract, listing, monkeypatch):
    monkeypatch.setattr("extract.job.devices_named", lambda name: ["cpu", "cpu"])
    assert "--decode gpu needs a CUDA device" in extract.error(
        "list.csv", "s", SHARDED, "--decode=gpu"
    )


@pytest.mark.parametrize("step", [["--prepare"], []])
def test_other_settings_or_another_source_are_refused(extract, listing, step):
    extract("list.csv", "s", *step)
    before = files_of("s")
    assert "--seed 0, not 1" in extract.error("list.csv", "s", "--seed=1")
    assert "--crop auto, not unset" in extract.error("list.csv", "s", "--no-crop", "--part=1/2")
    torch.save(timm.create_model(SMALL).state_dict(), "other.pth")
    assert "--weights sha256:" in extract.error("list.csv", "s", "--weights=other.pth")
    Path("edited.csv").write_text(Path("list.csv").read_text().replace(",2\n", ",1\n", 1))
    assert "another source" in extract.error("edited.csv", "s")
    assert files_of("s") == before
    extract(Path("list.csv").rename("moved.csv"), "s")
    extract("edited.csv", "s", "--replace", "--projector=none")
    extract("edited.csv", "fresh", "--projector=none")
    assert files_of("s") == files_of("fresh")


def test_replacing_an_unfinished_job(extract, listing):
    extract("list.csv", "s", "--part=1/2")
    before = files_of("s")
    assert "Did you mean" in extract.error("list.csv", "s", "--replace", "--backbone=resnt18")
    assert files_of("s") == before
    extract("list.csv", "s", "--replace", "--projector=none")
    extract("list.csv", "fresh", "--projector=none")
    assert files_of("s") == files_of("fresh")


def test_a_store_is_replaced_only_on_request_and_only_at_the_end(extract, listing):
    synthesise("s", 100)
    assert "already a store" in extract.error("list.csv", "s")
    extract("list.csv", "s", "--replace", "--prepare")
    assert len(open_store("s")["train"]) == 100
    extract("list.csv", "s")
    assert len(open_store("s")["train"]) == 42


def test_too_many_failures_stop_the_job_early_and_a_rerun_mends_it(extract, tmp_path, reads):
    rows = write_pictures(tmp_path / "late", 50) * 42
    Path("list.csv").write_text("".join(f"{path},{label}\n" for path, label in rows))
    job = "list.csv", "s", "--projector=none", "--shard-rows=40", "--threads=2"
    message = extract.error(*job)
    assert re.search(r"Stopped, as 104 of 104 images \(104 missing, such as 'd0/0.png'\)", message)
    assert len(reads) < 200
    extract(*job, "--images=late", "--batch=40")
    assert sum(map(len, open_store("s").splits.values())) == 2100
    assert not Path("s/skipped.csv").exists()


def test_failures_are_summed_over_parts_and_no_split_is_left_empty(extract, listing):
    for path, _ in listing[:12]:
        Path(path).unlink()
    job = "list.csv", "s", "--projector=none"
    extract(*job, "--part=1/1", "--max-failures=1")
    assert "12 of 60 images" in extract.error(*job, "--finish")
    assert "'pretrain' would be empty" in extract.error(*job, "--finish", "--max-failures=1")


def test_a_full_disk_and_a_second_writer(extract, clean, monkeypatch):
    def full(path, *_):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "")

    extract("list.csv", "s", SHARDED, "--part=1/2")
    with monkeypatch.context() as patch:
        patch.setattr("stream.store.parts.write_shard", full)
        assert "s/shards: No space left" in extract.error("list.csv", "s", SHARDED)
    with claimed(Path("s"), shared=True):
        assert "Another process is writing" in extract.error("list.csv", "s", SHARDED)
    extract("list.csv", "s", SHARDED)
    assert files_of("s") == files_of("clean")


def test_the_slurm_template(command, clean, arguments, tmp_path):
    """With a stand-in for sbatch, which runs each job at once, and for the command, which logs."""
    stand_ins = {
        "sbatch": """import os, subprocess
first = next(n for n, word in enumerate(sys.argv) if n and not word.startswith("--"))
array = [word for word in sys.argv[:first] if word.startswith("--array=1-")]
for task in range(int(array[0][10:]) if array else 1):
    subprocess.run(sys.argv[first:], env=os.environ | {"SLURM_ARRAY_TASK_ID": str(task + 1)})
print(f"{len(open('sbatch.log').readlines())};cluster")""",
        "extract-features": "",
    }
    for name, body in stand_ins.items():
        log = f"with open('{name}.log', 'a') as log: print(json.dumps(sys.argv[1:]), file=log)"
        Path(name).write_text(f"#!{sys.executable}\nimport json, sys\n{log}\n{body}")
        Path(name).chmod(0o755)
    store = "a b; $(touch ran)"
    settings = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PARTS": "2"}
    template = ROOT / "scripts/extract.slurm"
    subprocess.run([template, "list.csv", store, *arguments, "--replace"], env=settings, check=True)
    assert re.findall(r"--dependency=([\w:]+)", Path("sbatch.log").read_text()) == [
        "afterok:1",
        "afterany:2",
    ]
    steps = Path("extract-features.log").read_text().splitlines()
    assert len(steps) == 5
    for step in steps[:-1]:
        command(*json.loads(step))
    command(*json.loads(steps[-1].replace("=cpu", "=cuda:99")))  # That node has no GPU.
    assert_same(store, "clean")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--size=big"], "is not a size"),
        (["--size=0"], "size must be a whole number"),
        (["--part=4/3"], "no part 4 of 3"),
        (["--part=1/2", "--finish"], "cannot go with"),
        (["--part=1/2", "--replace"], "cannot go with"),
        (["--prepare", "--finish"], "not both"),
        (["--test-share=10"], "share from 0 to 1"),
        (["--max-failures=nan"], "share from 0 to 1"),
        (["--column=lable=x"], "Did you mean 'label'"),
        (["--column=label=lable"], "has no column 'lable'"),
        (["--images=nowhere"], "nowhere does not exist"),
        (["--pretrain-share=0"], "no 'pretrain' split"),
        (["--projector=trian"], "give 'train' or 'none'"),
        (["--backbone=resnt18"], "Did you mean 'resnet18'"),
        (["--backbone=resnet18.a1"], "has no weights 'resnet18.a1'"),
        (["--backbone=resnet18"], "does not fit 'resnet18'"),
        (["--weights=list.csv"], "cannot be read as plain tensors"),
        (["--device=cuda:99"], "torch finds"),
        (["--device=tpu"], "Unknown device"),
    ],
)
def test_bad_options_get_one_message_and_leave_nothing(extract, listing, options, message):
    assert message in extract.error("list.csv", "new/s", *options)
    assert not Path("new").exists()


def test_a_job_that_the_first_release_began_is_resumed(extract, listing, reads):
    """Its settings had no pooling, and its shards' notes named no card."""
    job = "list.csv", "s", SHARDED, "--projector=none"
    extract(*job, "--prepare")
    plan = read_plan(Path("s"))
    assert plan.backbone.keys() == {"name", "sha256", "timm"}
    assert plan.preprocessing.keys() == {"size", "crop", "interpolation", "mean", "std"}
    del plan.settings["pooling"]
    write_plan(Path("s"), plan)
    extract(*job, "--part=1/2")
    for path in Path("s/unfinished-job/records").iterdir():
        content = read_sealed(path, 1)
        del content["notes"]["card"]
        write_sealed(path, 1, content)
    extract(*job)
    assert len(reads) == 60
    assert "already complete" in extract(*job).stderr


def test_a_backbone_that_the_hub_cannot_serve_is_not_substituted(command, listing, monkeypatch):
    asked = []

    def offline(name, **options):
        asked.append(name)
        raise OSError("no route")

    monkeypatch.setattr(timm, "create_model", offline)
    message = command.error("list.csv", "s")
    assert re.search(r"could not be fetched \(no route\).*--backbone resnet50.a1_in1k", message)
    assert asked == ["resnet50.tv2_in1k"]


def test_parts_need_no_hub_once_the_job_is_prepared(listing, tmp_path, monkeypatch):
    settings = Settings(backbone="resnet18.a1_in1k", size=(32, 32), projector="none")
    job, create = (tmp_path / "list.csv", tmp_path / "s", settings), timm.create_model
    extract_features(*job, step="prepare")

    def offline(name, pretrained, **options):
        assert not pretrained
        return create(name, **options)

    monkeypatch.setattr(timm, "create_model", offline)
    threads = torch.get_num_threads()
    extract_features(*job, part=(1, 1), device="cpu", threads=1)
    extract_features(*job, step="finish")
    assert open_store(job[1])["train"].features.shape == (42, 512)
    assert torch.get_num_threads() == threads


def test_a_missing_extra_is_named(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    assert re.search(r"needs timm.*pip install 'replay-stream\[extract\]'", command.error("a", "b"))


def test_help_imports_nothing_of_the_extra():
    command = [sys.executable, "-X", "importtime", COMMANDS / "extract-features", "--help"]
    result = subprocess.run(command, check=True, capture_output=True, text=True)
    assert "--projector" in result.stdout
    assert not re.search(r"\| +(torch|timm|PIL|safetensors|numba)\b", result.stderr)


def test_each_option_has_its_keyword():
    options = {parameter.name for parameter in main.params}
    arguments = inspect.signature(extract_features).parameters.keys() - {"settings", "step"}
    switches = {"fetch", "prepare", "finish", "no_crop", "version", "encoding"}
    assert options == arguments | vars(Settings()).keys() | switches
