"""A job that calls MIOpen as frameworks do. Its arguments are Python statements to run."""

import json
import math
import os
import sys
import threading
from ctypes import (
    CDLL,
    Structure,
    byref,
    c_char,
    c_char_p,
    c_float,
    c_int,
    c_size_t,
    c_uint64,
    c_void_p,
)

os.environ["MIOPEN_EXPERIMENTAL_GCN_ASM_PATH"] = "/bin/true"
linked, runtime = CDLL("linked.so"), CDLL(None)
picked = [None]  # The kernel that ran last, for real. Unlike a solver's time, it never ties.
by_dlsym = False  # As XLA does. That goes past any preloaded library.

TYPES = {"f16": 0, "f32": 1, "s32": 2, "s8": 3, "bf16": 5}
PASSES = {"F": "Forward", "B": "BackwardData", "W": "BackwardWeights"}
MEMORY = [c_void_p(4096 * n) for n in range(1, 5)]


class Performance(Structure):
    _fields_ = ("algorithm", c_int), ("ms", c_float), ("workspace", c_size_t)


class Solution(Structure):
    _fields_ = ("ms", c_float), ("workspace", c_size_t), ("id", c_uint64), ("algorithm", c_int)


def call(name, *arguments, unseen=False):
    function = None if by_dlsym or unseen else getattr(linked, f"linked{name}", None)
    if status := (function or getattr(linked, f"miopen{name}"))(*arguments):
        raise RuntimeError(f"{name} gave {status}")


def create(name, *arguments):
    call(name, byref(made := c_void_p()), *arguments)
    return made


def ints(values):
    return (c_int * len(values))(*values)


def tensor(sizes, dtype, is_last):
    order = [0, *range(2, len(sizes)), 1] if is_last else list(range(len(sizes)))
    strides = [
        math.prod(sizes[a] for a in order[order.index(axis) + 1 :]) for axis in sorted(order)
    ]
    made = create("CreateTensorDescriptor")
    call("SetTensorDescriptor", made, TYPES[dtype], len(sizes), ints(sizes), ints(strides))
    return made


def solver_name(number):
    """Asks miopen::solver::Id, since the public API has only numbers."""
    solver, text = (c_char * 64)(), (c_char_p * 4)()
    linked._ZN6miopen6solver2IdC1Em(solver, c_uint64(number))
    linked._ZNK6miopen6solver2Id8ToStringB5cxx11Ev(text, solver)
    return text[0].decode()


class Conv:
    """One pass of a convolution. By default, the forward one of a 3x3."""

    def __init__(self, batch=8, x=(64, 28, 28), w=(64, 64, 3, 3), direction="F", **options):
        rank, get = len(x) - 1, options.get
        self.direction, self.name = direction, PASSES[direction]
        self.conv = conv = create("CreateConvolutionDescriptor")
        window = (ints(get(name, [1] * rank)) for name in ("padding", "stride", "dilation"))
        call("InitConvolutionNdDescriptor", conv, rank, *window, get("transposed", 0))
        call("SetConvolutionGroupCount", conv, get("groups", 1))
        if get("deterministic"):
            call("SetConvolutionAttribute", conv, 1, 1)
        if get("benchmark"):  # What torch.backends.cudnn.benchmark does.
            call("SetConvolutionFindMode", conv, 1)
        dtype, is_last, sizes = get("dtype", "f32"), get("nhwc"), ints([batch, *x])
        self.x, self.w = tensor([batch, *x], dtype, is_last), tensor(w, dtype, is_last)
        plain = tensor([batch, *x], dtype, False), tensor(w, dtype, False)
        call("GetConvolutionNdForwardOutputDim", conv, *plain, byref(c_int()), sizes)
        self.y = tensor(list(sizes), "s32" if dtype == "s8" else dtype, is_last)
        x, w, y = self.x, self.w, self.y
        self.tensors = a, b, c = {"F": (x, w, y), "B": (y, w, x), "W": (y, x, w)}[direction]
        self.described = (handle, *((b, a) if direction == "F" else (a, b)), conv, c)

    def find(self, workspace=None, exhaustive=False):
        """Finds and runs the best solver. Returns whether MIOpen searched, and the solver."""
        call(f"Convolution{self.name}GetWorkSpaceSize", *self.described, byref(size := c_size_t()))
        size.value = size.value if workspace is None else min(workspace, size.value)
        (a, b, c), (p, q, r, scratch) = self.tensors, MEMORY
        best, room, before = Performance(), (scratch if size.value else None, size), launches()
        results = 1, byref(c_int()), byref(best)
        find = f"FindConvolution{self.name}Algorithm"
        call(find, handle, a, p, b, q, self.conv, c, r, *results, *room, exhaustive)
        how = "searched" if launches() > before else "hit"
        inputs, output = (byref(c_float(1)), a, p, b, q), (byref(c_float(0)), c, r)
        call(f"Convolution{self.name}", handle, *inputs, self.conv, best.algorithm, *output, *room)
        picked[0] = last_kernel()
        same = (s for s in self.solutions(unseen=True) if math.isclose(s.ms, best.ms, rel_tol=1e-4))
        return how, next((solver_name(s.id) for s in same if s.algorithm == best.algorithm), None)

    def find_2(self):
        """Does as `find`, through Find 2.0."""
        problem = create("CreateConvProblem", self.conv, "FBW".index(self.direction))
        for number, each in enumerate((self.x, self.w, self.y), 1):
            call("SetProblemTensorDescriptor", problem, number, each)
        best, before = c_void_p(), launches()
        call("FindSolutions", handle, problem, None, byref(best), byref(c_size_t()), c_size_t(1))
        call("GetSolutionSolverId", best, byref(solver := c_uint64()))
        call("DestroySolution", best)
        call("DestroyProblem", problem)
        return "searched" if launches() > before else "hit", solver_name(solver.value)

    def immediate(self):
        """Runs the first solution with the workspace that it asks for. Returns its solver."""
        call(f"Convolution{self.name}GetSolutionCount", *self.described, byref(n := c_size_t()))
        assert n.value <= 10, "PyTorch raises: Number of solutions is greater than max supported"
        best, (p, q, r, scratch) = self.solutions()[0], MEMORY
        _, a, b, conv, c = self.described
        room = scratch if best.workspace else None, c_size_t(best.workspace), c_uint64(best.id)
        call(f"Convolution{self.name}Immediate", handle, a, p, b, q, conv, c, r, *room)
        picked[0] = last_kernel()
        return solver_name(best.id)

    def solutions(self, unseen=False):
        found, count = (Solution * 32)(), c_size_t()
        room = c_size_t(len(found)), byref(count), found
        call(f"Convolution{self.name}GetSolution", *self.described, *room, unseen=unseen)
        return found[: count.value]


def find(*arguments, workspace=None, exhaustive=False, **options):
    say(*Conv(*arguments, **options).find(workspace, exhaustive))


def last_kernel():
    runtime.last_launched.restype = c_char_p
    return runtime.last_launched().decode()


def say(*facts):
    os.write(1, f"{json.dumps(facts if len(facts) > 1 else facts[0])}\n".encode())


def wait():
    """Waits until the test sends a line."""
    say(["waiting"])
    sys.stdin.readline()


def in_threads(*works):
    threads = [threading.Thread(target=work) for work in works]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


if __name__ == "__main__":
    handle, launches = create("Create"), runtime.launches
    exec("\n".join(sys.argv[1:]))
