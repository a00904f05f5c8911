"""Unmodified programs, from raw input to text or boxes, in strict exact mode."""

import shutil
import subprocess
import sys

import pytest
import torch
from support import OLD_CPU, ROOT, cli, free_port, python, write_script

FOLDER = ROOT / "tests" / "arithmetic" / "exact" / "programs" / "pipelines"
NEW = {"OMP_NUM_THREADS": "2"}
OLD = OLD_CPU | {"OMP_NUM_THREADS": "1", "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX512_ICL AVX512_SPR"}
pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="no older CPU to be"
)


def exact_lines(*words):
    """What a Python command line prints in exact mode. That is the same on both CPUs, and without it is not."""
    printed = []
    for start in ([], ["-m", "samebits", "run", "--exact", "--", sys.executable]):
        for env in (NEW, OLD):
            process = python(*start, *words, env=env, timeout=3000)
            assert process.returncode == 0 and "samebits:" not in process.stderr, process.stderr
            printed.append(process.stdout)
    assert printed[0] != printed[1] and printed[2] == printed[3]
    return printed[2].splitlines()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng, to speak")
def test_whisper_with_its_feature_extractor(tmp_path):
    pytest.importorskip("transformers")
    subprocess.run(["espeak-ng", "-s", "130", "-w", tmp_path / "a.wav", "The weather is very nice today."], check=True)
    assert "nice today" in exact_lines(FOLDER / "transcribe.py", tmp_path / "a.wav")[0]


@pytest.mark.slow
def test_detr_with_its_image_processor(tmp_path):
    for package in ("transformers", "timm", "torchvision"):
        pytest.importorskip(package)
    from PIL import Image, ImageDraw

    image = Image.effect_mandelbrot((900, 220), (-2, -1, 1, 1), 50).convert("RGB")
    draw = ImageDraw.Draw(image)
    draw.regular_polygon((200, 110, 90), 8, fill="red", outline="white", width=5)
    draw.text((200, 110), "STOP", "white", anchor="mm", font_size=56)
    image.save(tmp_path / "a.png")
    assert exact_lines(FOLDER / "detect.py", tmp_path / "a.png")[0].startswith("stop sign")


@pytest.mark.slow
def test_a_trainer_under_accelerate_launch(tmp_path):
    for package in ("transformers", "accelerate"):
        pytest.importorskip(package)
    port = free_port()
    launch = "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2, "--main_process_port", port
    assert exact_lines(*launch, FOLDER / "fine_tune.py", tmp_path)[1].startswith("ranks: 2")


def test_a_library_that_asks_for_the_instruction_set_is_steered_or_named(tmp_path):
    for name in ("torchvision", "other_library"):
        write_script(tmp_path, "import torch\nask = lambda: torch.backends.cpu.get_cpu_capability()", f"{name}.py")
    script = write_script(tmp_path, "import torchvision as a, other_library as b\nprint(a.ask(), b.ask(), b.ask())")
    process = cli("run", "--exact", script, env=OLD_CPU)
    assert process.stdout == "AVX2 DEFAULT DEFAULT\n"
    assert process.stderr.count("asks for the CPU's instruction set") == process.stderr.count("other_library.py:2") == 1
