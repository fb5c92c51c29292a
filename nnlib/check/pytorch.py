"""PyTorch's layers, for the report. On a GPU they are cuDNN's, replayed as CUDA graphs."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType

from nnlib.check.cases import Case
from nnlib.check.timing import seconds_a_call


def time_pytorch(platform: str, number: int, cases: Sequence[Case]) -> Iterator[float]:
    """The seconds of each case. Half precision gets the faster of its two kinds."""
    torch = importlib.import_module("torch")  # Type checkers need not read it.
    if platform == "cuda":
        torch.cuda.set_device(number)
    # On most CPUs, PyTorch's float16 is so slow that timing it would take minutes.
    halves = ["bfloat16"] if platform == "cpu" else ["bfloat16", "float16"]
    for case in cases:
        dtypes = ["float32"] if case.dtype == "float32" else halves
        yield min(seconds_a_call(*(_call(torch, platform, case._replace(dtype=d)) for d in dtypes)))


def _call(torch: ModuleType, platform: str, case: Case) -> Callable[[], None]:
    placed = {"device": platform, "dtype": getattr(torch, case.dtype)}
    layer = getattr(torch.nn, case.cell.upper())(case.width, case.width, batch_first=True, **placed)
    x = torch.randn(case.batch, case.steps, case.width, requires_grad=True, **placed)
    cotangent = torch.randn_like(x)

    def run() -> None:
        torch.autograd.grad(layer(x)[0], [x, *layer.parameters()], cotangent)

    return run if platform == "cpu" else as_cuda_graph(torch, run)


def as_cuda_graph(torch: ModuleType, run: Callable[[], None]) -> Callable[[], None]:
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            run()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()

    def replay(keep_alive: object = run) -> None:
        graph.replay()
        torch.cuda.synchronize()

    return replay
