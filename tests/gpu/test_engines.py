"""The whole GPU back ends, where rnnserve and their runtimes are installed."""

import subprocess
import sys

import pytest

from tests.gpu.subprocesses import assert_all_pass, run_pytest

onnxruntime = pytest.importorskip("onnxruntime")

SENTENCES = """A man is sleeping.
Two dogs run across the green field.
Where is the station?
She did not want to go home, because it was raining.
Thank you.
"""


@pytest.fixture(autouse=True)
def installed(device, tmp_path, monkeypatch):
    pytest.importorskip("rnnserve.compiled._kernels", reason="needs rnnserve to be installed")
    monkeypatch.setenv("RNNSERVE_ENGINE_CACHE", str(tmp_path))


def require(backend):
    if backend == "tensorrt":
        # In another process, because other tests put the lean package in its place.
        if subprocess.run([sys.executable, "-c", "import tensorrt"]).returncode:
            pytest.skip("needs TensorRT")
    elif "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")


def rnnserve(*arguments):
    command = [sys.executable, "-m", "rnnserve", *arguments]
    done = subprocess.run(command, input=SENTENCES, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("backend", ["cuda", "tensorrt"])
def test_the_contract(backend):
    require(backend)
    suite = ("tests/serving/backends/test_contract.py", "-k", backend)
    assert_all_pass(*run_pytest(*suite, environment={"RNNSERVE_TEST_REAL_GPU": "1"}))


def test_cuda_translates_the_demo_as_the_cpu_does():
    require("cuda")
    assert rnnserve("translate", "--backend", "cuda") == rnnserve("translate", "--backend", "cpu")


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("flags", [[], ["--no-plugin"], ["--precision", "fp16"]], ids=str)
def test_engines_built_in_one_process_translate_in_another(flags):
    require("tensorrt")
    rnnserve("build", *flags)
    ours, cpus = (rnnserve("translate", "--backend", n).splitlines() for n in ("tensorrt", "cpu"))
    different = sum(one != other for one, other in zip(ours, cpus, strict=True))
    assert different <= ("fp16" in flags)  # fp16 may turn a near-tie
