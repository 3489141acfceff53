import subprocess
import sys

from rnnserve import Translator
from tests.support import ROOT

WITHOUT_RNNSERVE = """
import runpy, sys
sys.modules["rnnserve"] = None
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_the_loop_for_stock_onnx_runtime_says_what_rnnserve_says(demo):
    lines = ["Good morning.", "I bought a red car for my brother last week.", "Where is Zoë?"]
    example = ROOT / "examples" / "onnx_runtime_loop.py"
    command = [sys.executable, "-c", WITHOUT_RNNSERVE, example, demo]
    said = subprocess.check_output(command, input="\n".join(lines), encoding="utf-8").splitlines()
    with Translator(demo, threads=1) as translator:
        assert said == [each.text for each in translator.translate(lines, beam=1)]
