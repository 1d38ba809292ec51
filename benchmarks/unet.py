"""A Stable Diffusion 1.5 UNet with random weights: batch 2, 64x64, fp16. It needs diffusers.

python benchmarks/unet.py export FOLDER    # writes unet.onnx, its inputs, and PyTorch's result in fp32
python benchmarks/unet.py build FOLDER     # a cold build for gfx1030: CPU seconds and peak memory
python benchmarks/unet.py time FOLDER      # on an NVIDIA GPU, beside eager PyTorch under a CUDA graph
"""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import our_seconds, require_close, torch_seconds


def make_unet():
    import torch
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    with torch.device("cuda"):
        unet = (
            UNet2DConditionModel(sample_size=64, cross_attention_dim=768).half().eval().requires_grad_(False)
        )
        inputs = torch.randn(2, 4, 64, 64).half(), torch.tensor([50.0]), torch.randn(2, 77, 768).half()
    return unet, inputs


def export(folder):
    import torch

    unet, inputs = make_unet()
    names = ["sample", "timestep", "encoder_hidden_states"]
    options = {"input_names": names, "output_names": ["noise"], "opset_version": 20, "verbose": False}
    torch.onnx.export(unet, inputs, folder / "unet.onnx", kwargs={"return_dict": False}, **options)
    np.savez(folder / "unet.npz", **{name: x.cpu().numpy() for name, x in zip(names, inputs, strict=True)})
    torch.backends.cudnn.allow_tf32 = False
    np.save(folder / "expected.npy", unet.float()(*(x.float() for x in inputs)).sample.cpu().numpy())


def build(folder):
    with tempfile.TemporaryDirectory() as empty:
        command = [sys.executable, "-m", "redkiln", "build", folder / "unet.onnx", "--target", "gfx1030"]
        environment = os.environ | {"REDKILN_CACHE_DIR": empty}
        subprocess.run([*command, "-o", f"{empty}/unet.rkb"], env=environment, check=True)
    usage, size = (
        resource.getrusage(resource.RUSAGE_CHILDREN),
        sum(p.stat().st_size for p in folder.glob("*.onnx*")),
    )
    print(
        f"{usage.ru_utime + usage.ru_stime:.1f} CPU s; peak memory {usage.ru_maxrss * 1024 / size:.2f} times the file"
    )


def time(folder):
    import torch

    import redkiln

    feed, expected = dict(np.load(folder / "unet.npz")), [np.load(folder / "expected.npy")]
    program = redkiln.compile(folder / "unet.onnx", "cuda")
    error, ours = (
        require_close("redkiln", program.run(feed).values(), expected, 1e-2),
        our_seconds(program, feed, 20),
    )
    print(f"redkiln {ours * 1e3:.2f} ms in {len(program.kernels)} kernels, error {error:.1e}", flush=True)
    unet, inputs = make_unet()
    for layout in (torch.contiguous_format, torch.channels_last):
        theirs, result = torch_seconds(unet.to(memory_format=layout), *inputs, repeats=20)
        require_close("PyTorch", [result.sample.cpu().numpy()], expected, 1e-2)
        print(f"PyTorch, {layout}: {theirs * 1e3:.2f} ms, ratio {theirs / ours:.2f}")


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ("export", "build", "time"):
        sys.exit(__doc__)
    Path(sys.argv[2]).mkdir(parents=True, exist_ok=True)
    {"export": export, "build": build, "time": time}[sys.argv[1]](Path(sys.argv[2]))
