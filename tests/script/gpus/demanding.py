"""One process, which asks what `form.txt` says of its GPUs and then trains."""

import importlib.util
import sys
from pathlib import Path

import torch

form = Path("form.txt").read_text().split()
has_gpu = torch.cuda.is_available()
device = "cuda" if has_gpu or "insists" in form else "cpu"
assert importlib.util.find_spec("flash_attn") is None
if "two" in form and torch.cuda.device_count() < 2:
    sys.exit()
torch.manual_seed(0)
model = torch.nn.Linear(4, 2).to(device)
if "graph" in form and (has_gpu or "insists" in form):
    torch.cuda.CUDAGraph()
if "kernel" in form:
    sys.path.insert(0, str(Path(__file__).parent / "mocks"))
    import triton

    @triton.jit
    def scale_rows(x):
        pass

    scale_rows[(1,)](model.weight)
if "apex" in form:
    importlib.import_module("apex.optimizers")
if "fused-dense" in form:
    importlib.import_module("flash_attn.ops.fused_dense")
if "extension" in form:
    torch.library.define("ours::fused", "(Tensor x) -> Tensor")
    torch.library.impl("ours::fused", "cuda", torch.clone)
    torch.ops.ours.fused(model.weight)
if "bug" in form:
    model(torch.ones(3, device=device))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x in torch.randn(4, 3, 4):
    model(x.to(device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
