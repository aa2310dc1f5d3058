import ctypes
import subprocess
import sys
from types import SimpleNamespace

import pytest

from stream import InputError
from stream.neighbours.cuda import engine, fused, plain, probe
from stream.neighbours.cuda.selection import KERNEL_VARIABLE
from stream.runtime import extras
from tests.stream.neighbours.cuda.cases import chosen_by_the_engine


def test_the_probe_imports_neither_torch_nor_triton():
    script = (
        "import sys; from stream.neighbours.cuda import engine, probe; "
        "engine.CudaEngine().available(); "
        "print(probe._torch_cuda(), {'torch', 'triton'} & set(sys.modules))"
    )
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    import torch

    assert said.split() == [str(torch.version.cuda).split(".")[0], "set()"]


class Driver:
    def __init__(self, devices, version):
        self.cuInit = lambda flags: 0 if devices else 100
        self.cuDeviceGetCount = lambda out: out.__setitem__(0, devices) or 0
        self.cuDriverGetVersion = lambda out: out.__setitem__(0, version) or 0


@pytest.mark.parametrize(
    ("packages", "built_for", "driver", "cause"),
    [
        ("torch triton", "'12.6'", Driver(2, 12040), None),
        ("torch triton", "'12.6'", Driver(1, 13000), None),
        ("torch", "'12.6'", Driver(1, 12040), r"needs triton.*'replay-stream\[gpu\]'"),
        ("torch triton", "'12.6'", None, "no NVIDIA driver"),
        ("torch triton", "'12.6'", Driver(0, 12040), "CUDA_VISIBLE_DEVICES"),
        ("torch triton", "None", Driver(1, 12040), "built without CUDA"),
        ("torch triton", "'13.0'", Driver(1, 12040), "a driver for CUDA 13"),
    ],
)
def test_what_is_missing_is_named(packages, built_for, driver, cause, tmp_path, monkeypatch):
    def library(name):
        if driver is None:
            raise OSError
        return driver

    (tmp_path / "version.py").write_text(f"debug = False\ncuda: Optional[str] = {built_for}\n")
    spec = SimpleNamespace(origin=str(tmp_path / "__init__.py"))
    for module in (probe, extras):
        monkeypatch.setattr(module, "find_spec", lambda name: spec if name in packages else None)
    monkeypatch.setattr(ctypes, "CDLL", library)
    assert engine.CudaEngine().available() == (cause is None)
    if cause:
        with pytest.raises(InputError, match=f"{cause}.*--engine cpu"):
            engine.CudaEngine().require()


def test_a_kernel_that_fails_its_trial_gives_way_to_the_torch_path(monkeypatch, caplog):
    monkeypatch.setenv(engine.DEVICES_VARIABLE, "cpu,cpu")
    assert chosen_by_the_engine() == "torch"
    assert not caplog.messages

    def careless(self, asked, codes, lows, k):
        return sound(plain.Plain(2**20), asked, codes, lows + 1e9 * (lows > lows.median()), k)

    sound = plain.Plain.__call__
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(fused.Fused, "__call__", careless)
    assert chosen_by_the_engine() == "torch"
    assert "its graph differs" in caplog.text
    monkeypatch.setenv(KERNEL_VARIABLE, "triton")
    with pytest.raises(InputError, match="The Triton kernel fails on cpu"):
        chosen_by_the_engine()
    monkeypatch.setenv(KERNEL_VARIABLE, "torch")
    monkeypatch.setattr(plain.Plain, "__call__", careless)
    with pytest.raises(InputError, match=r"graph differs.*--engine cpu"):
        chosen_by_the_engine()


def test_a_device_that_torch_cannot_use_is_a_message(monkeypatch):
    monkeypatch.setenv(engine.DEVICES_VARIABLE, "cuda:99")
    with pytest.raises(InputError, match="torch cannot use the GPU"):
        chosen_by_the_engine()
