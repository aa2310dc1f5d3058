"""Finding cards, choosing between them and the CPU, and giving way. The driver is a stand-in."""

import ctypes
import logging
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from stream import InputError
from stream.neighbours import engines
from stream.neighbours.cuda import devices, engine, fused, plain, probe, selection
from stream.neighbours.cuda.selection import KERNEL_VARIABLE
from stream.neighbours.cuda.share import Share
from stream.neighbours.settings import Search
from stream.runtime import extras
from tests.stream.neighbours.cuda.cases import ROOMY, chosen_by_the_engine

H100, L4, T4 = ("H100", 9, 0, 132), ("L4", 8, 9, 58), ("T4", 7, 5, 40)
DISPLAY = "P400", 6, 1, 2


@pytest.mark.slow
def test_the_probe_imports_neither_torch_nor_triton():
    script = (
        "import sys; from stream.neighbours import engines; engines.installed(); "
        "from stream.neighbours.cuda import probe; "
        "print(probe._torch_cuda(), {'torch', 'triton'} & set(sys.modules))"
    )
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert said.split() == [str(torch.version.cuda).split(".")[0], "set()"]


def libcuda(cards, version=12040):
    def answering(value):
        return lambda out, *arguments: out.__setitem__(0, value(*arguments)) or 0

    return SimpleNamespace(
        cuInit=lambda flags: 0 if cards else 100,
        cuDriverGetVersion=answering(lambda: version),
        cuDeviceGetCount=answering(lambda: len(cards)),
        cuDeviceGet=answering(lambda number: number),
        cuDeviceGetAttribute=answering(lambda which, n: cards[n][{75: 1, 76: 2, 16: 3}[which]]),
        cuDeviceGetName=lambda out, _, n: setattr(out, "value", cards[n][0].encode()),
    )


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def machine(driver, packages="torch triton", built_for="'12.6'", threads=2):
        def library(name):
            if driver is None:
                raise OSError
            return driver

        (tmp_path / "version.py").write_text(f"debug = False\ncuda: Optional[str] = {built_for}\n")
        spec = SimpleNamespace(origin=str(tmp_path / "__init__.py"))
        for module in (probe, extras):
            monkeypatch.setattr(module, "find_spec", lambda n: spec if n in packages else None)
        monkeypatch.setattr(ctypes, "CDLL", library)
        monkeypatch.setattr(engines, "usable_threads", lambda: threads)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    return machine


@pytest.mark.parametrize(
    ("packages", "built_for", "driver", "cause"),
    [
        ("torch triton", "'12.6'", libcuda([T4, T4]), None),
        ("torch triton", "'12.6'", libcuda([T4], 13000), None),
        ("torch", "'12.6'", libcuda([T4]), r"needs triton.*'replay-stream\[cuda\]'"),
        ("torch triton", "'12.6'", None, "no NVIDIA driver"),
        ("torch triton", "'12.6'", libcuda([]), "CUDA_VISIBLE_DEVICES"),
        ("torch triton", "None", libcuda([T4]), "built without CUDA"),
        ("torch triton", "'13.0'", libcuda([T4]), "a driver for CUDA 13"),
    ],
)
def test_what_is_missing_is_named(packages, built_for, driver, cause, machine):
    machine(driver, packages, built_for)
    assert ("cuda" in engines.installed()) == (cause is None)
    if cause:
        with pytest.raises(InputError, match=f"{cause}.*--engine cpu"):
            engines.require("cuda")


def test_a_card_that_would_hold_the_others_back_is_left_out(machine):
    machine(libcuda([DISPLAY, H100, T4, H100]))
    assert engine.device_names() == ["cuda:1", "cuda:3"]
    machine(libcuda([T4, T4, T4]))
    assert engine.device_names() == ["cuda:0", "cuda:1", "cuda:2"]


def automatic(rows, mode="auto"):
    search = engines.resolved(Search(mode, engine="auto"), rows, rows // 10, 256)
    assert search.engine_optional == (search.engine == "cuda")
    return f"{search.engine} {search.mode}"


@pytest.mark.parametrize(
    ("cards", "threads", "rows", "mode", "expected"),
    [
        ([H100], 2, 50_000, "auto", "cpu exact"),  # Done before torch would be imported.
        ([H100], 2, 580_000, "auto", "cuda exact"),
        ([H100], 64, 39_000_000, "auto", "cuda exact"),
        ([H100], 2, 39_000_000, "approx", "cpu approx"),
        ([L4], 2, 39_000_000, "auto", "cpu approx"),
        ([L4] * 4, 2, 39_000_000, "auto", "cuda exact"),
        ([T4], 2, 1_500_000, "auto", "cuda exact"),
        ([T4], 64, 1_500_000, "auto", "cpu exact"),  # More cores change the engine, not the graph.
        ([T4], 2, 39_000_000, "auto", "cpu approx"),
        ([T4], 2, 39_000_000, "exact", "cuda exact"),
        ([DISPLAY], 2, 580_000, "auto", "cpu exact"),
    ],
)
def test_auto_goes_by_the_class_of_card(
    cards, threads, rows, mode, expected, machine, monkeypatch, caplog
):
    machine(libcuda(cards), threads=threads)
    monkeypatch.setattr(devices, "working_devices", list)
    with caplog.at_level(logging.INFO, "replay_stream"):
        assert automatic(rows, mode) == expected
    assert (f"--engine auto takes {expected.split()[0]}" in caplog.text) == (rows > 50_000)


def test_auto_passes_over_a_card_that_torch_has_no_code_for(machine, monkeypatch, caplog):
    def no_code(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution\nMore advice.")

    machine(libcuda([H100]))
    monkeypatch.setattr(devices, "Device", str)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_100"])
    monkeypatch.setattr(torch, "ones", no_code)
    assert automatic(39_000_000) == "cpu approx"
    assert "cannot run: torch cannot use cuda:0" in caplog.text
    assert "has code for sm_100 only" in caplog.text

    monkeypatch.setattr(torch, "ones", lambda *_, **__: torch.zeros(2))
    assert automatic(39_000_000) == "cuda exact"
    monkeypatch.setattr(torch, "ones", no_code)
    assert automatic(39_000_000) == "cuda exact"  # A success is remembered, ...
    machine(libcuda([H100]), built_for="'12.8'")
    assert automatic(39_000_000) == "cpu approx"  # ... for that torch.


def test_a_kernel_that_fails_its_self_test_gives_way(monkeypatch, caplog):
    monkeypatch.setenv(engine.DEVICES_VARIABLE, "cpu,cpu")
    assert chosen_by_the_engine() == "torch"
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]

    def careless(self, asked, codes, lows, k):
        return sound(plain.Plain(2**20), asked, codes, lows + 1e9 * (lows > lows.median()), k)

    sound = plain.Plain.__call__
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(fused.Fused, "__call__", careless)
    assert chosen_by_the_engine() == "torch"
    assert "its graph differs" in caplog.text
    monkeypatch.setenv(KERNEL_VARIABLE, "triton")
    with pytest.raises(InputError, match="the Triton kernel fails on cpu"):
        chosen_by_the_engine()
    monkeypatch.setenv(KERNEL_VARIABLE, "torch")
    monkeypatch.setattr(plain.Plain, "__call__", careless)
    with pytest.raises(InputError, match=r"graph differs.*--engine cpu"):
        chosen_by_the_engine()
    assert chosen_by_the_engine(optional=True) not in ("torch", "triton")
    assert "The CPU goes on" in caplog.text


@pytest.mark.parametrize("quicker", ["torch", "triton"])
def test_the_quicker_path_is_taken_and_named(quicker, monkeypatch, caplog):
    monkeypatch.setenv(engine.DEVICES_VARIABLE, "cpu")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(fused.Fused, "__call__", lambda _, *work: plain.Plain(2**20)(*work))
    monkeypatch.setattr(selection, "_seconds", lambda _, kernel, *__: kernel.name != quicker)
    with caplog.at_level(logging.INFO, "replay_stream"):
        assert chosen_by_the_engine() == quicker
    assert f"runs on cpu with {quicker}" in caplog.text


def test_the_timed_work_lets_as_few_rows_pass_as_a_long_join():
    asked, codes, lows = selection.timed_work(
        SimpleNamespace(where="cpu", processors=16), 32, ROOMY
    )
    passing = lows - asked.codes.float() @ codes.float().T < asked.ceilings[:, None]
    assert np.isclose(passing.sum() / passing.numel(), 16 / 4e6, rtol=0.5, atol=0)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: unknown")])
def test_a_card_that_fails_in_mid_run_stops_it_or_gives_way(error, monkeypatch, caplog):
    def failing(share, tile):
        if len(tile) == 149:  # Not in the self-test.
            raise error
        search(share, tile)

    search = Share.search
    monkeypatch.setenv(engine.DEVICES_VARIABLE, "cpu")
    monkeypatch.setattr(Share, "search", failing)
    with pytest.raises(InputError, match=r"the GPU (ran out|failed).*--engine cpu"):
        chosen_by_the_engine()
    chosen_by_the_engine(optional=True)
    assert "The CPU goes on" in caplog.text


def test_a_device_that_torch_cannot_use_is_a_message(monkeypatch):
    monkeypatch.setenv(engine.DEVICES_VARIABLE, "cuda:99")
    with pytest.raises(InputError, match="torch cannot use cuda:99"):
        chosen_by_the_engine()


@pytest.mark.parametrize(
    ("release", "refused"), [("3.2.0", True), ("3.3.1", False), ("3.10", False)]
)
def test_a_triton_that_would_abort_is_not_used(machine, monkeypatch, release, refused):
    machine(libcuda([H100]))
    monkeypatch.setattr(probe, "version", lambda _: release)
    assert probe.obstacle().startswith("it needs Triton 3.3") == refused
