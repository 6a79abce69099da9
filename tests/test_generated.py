"""Reading and rewriting what Inductor generates, on made-up modules in their form for a card."""

import ast
import ctypes
import textwrap
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import ROWS, WIDTH, bits, storm

from elbowroom.torch import compiled
from elbowroom.torch.engine import native
from elbowroom.torch.generated import BLANK, STAND_IN, Kernel, Module

STORE = "tl.store(out_ptr0 + (x0), tmp1, xmask)"


def triton(name, pointers="in_ptr0, out_ptr0", body=STORE, defined=None):
    return f"""
# Topologically Sorted Source Nodes: [scatter], Original ATen: [aten.scatter]
{name} = async_compile.triton('{defined or name}', '''
import triton
import triton.language as tl

@triton.jit
def _triton_helper_fn_add0(arg0_0, arg1_0):
    return arg0_0 + arg1_0

@triton_heuristics.pointwise(
    size_hints={{'x': 32768}},
    triton_meta={{'signature': {{'in_ptr0': '*fp32', 'out_ptr0': '*fp32', 'xnumel': 'i32'}}}},
    inductor_meta={{'kernel_name': '{name}', 'atomic_add_found': False, 'num_store': 1}},
)
@triton.jit
def {defined or name}({pointers}, xnumel, XBLOCK : tl.constexpr):
    {body}
''', device_str='cuda')
"""


def cpp(body):
    return f"""
cpp_fused_0 = async_compile.cpp_pybinding(['float*', 'const float*', 'float*', 'int64_t'], r'''
extern "C"  void  kernel(float* in_out_ptr0,
                       const float* in_ptr0,
                       float* out_ptr0,
                       const int64_t ks0)
{{
    {body}
}}
''')
"""


KERNELS = (
    triton("triton_poi_fused_0")
    + triton("triton_poi_fused_1", "in_out_ptr0")
    + triton("triton_tem_fused_mm_2", "arg_A, out_ptr0")
    + triton("mine_0", defined="mine")
)


def module(kernels=KERNELS, body="pass", results="buf0, "):
    return f"""{kernels}
class Runner:
    def call(self, args):
        primals_1, = args
        args.clear()
        with torch.cuda._DeviceGuard(0):
            torch.cuda.set_device(0)
            stream0 = get_raw_stream(0)
{textwrap.indent(textwrap.dedent(body), " " * 12)}
        return ({results})

runner = Runner()
call = runner.call
"""


def rewritten(body, results="buf1, ", trains=True):
    """The lines of `call` from the body on."""
    code = ast.unparse(Module(module(body=body, results=results)).call(trains))
    return [line.strip() for line in code.split("\n")[6:]]


def only_kernel(source):
    (kernel,) = Module(module(source)).kernels.values()
    return kernel


@pytest.mark.parametrize("kind", ["poi", "per", "red", "for"])
@pytest.mark.parametrize("defined", [None, "triton_"])
def test_a_triton_kernel_is_read_from_its_signature(kind, defined):
    source = triton(
        f"triton_{kind}_fused_0", "in_out_ptr0, in_ptr0, out_ptr12, ks0", STORE, defined
    )
    assert only_kernel(source) == Kernel(["in_out", "in", "out", "", "", ""], repeats=True)


def test_so_is_one_that_is_defined_as_a_function():
    source = triton("triton_poi_fused_0", body="tl.atomic_add(out_ptr0 + (x0), tmp1)")
    assert only_kernel(source.split("'''")[1]) == only_kernel(source)
    assert only_kernel(source) == Kernel(["in", "out", "", ""], repeats=False)


def test_so_is_a_cpp_kernel():
    source = cpp("out_ptr0[static_cast<int64_t>(x0)] = in_ptr0[static_cast<int64_t>(tmp3)];")
    assert only_kernel(source) == Kernel(["in_out", "in", "out", ""], repeats=True)


def test_a_kernel_is_priced_by_what_it_computes():
    copy, tanh, dropout = [
        only_kernel(cpp(body)).seconds_per_element
        for body in ("", "auto tmp1 = tmp0.tanh();", "r[0] = normalized_rand_cpu(tmp0, offset[0]);")
    ]
    assert 0 == copy < tanh < dropout


def test_templates_split_scans_and_the_users_kernels_are_not_recognised():
    others = triton("triton_spl_fused_cumsum_3") + cpp("}\nvoid micro_gemm(float* C) {")
    assert list(Module(module(KERNELS + others)).kernels) == [
        "triton_poi_fused_0",
        "triton_poi_fused_1",
    ]


@pytest.mark.parametrize(
    "source",
    [
        triton("triton_poi_fused_0", body="tl.atomic_add(out_ptr0 + (x0), tmp1, sem='relaxed')"),
        triton("triton_poi_fused_0", body="tl.store(out_ptr0 + (x0 + 32*tmp4), tmp6, xmask)"),
        triton("triton_poi_fused_scatter_0"),
        triton("triton_poi_fused__unsafe_index_put_0"),
        cpp("atomic_add(&out_ptr0[static_cast<int64_t>(x0)], tmp1);"),
        cpp("atomic_add_vec<float, 2, 1>(out_ptr0, tmp3, tmp1);"),
        cpp("transpose_mxn<float,static_cast<int64_t>(8),static_cast<int64_t>(8),true>(tmp1);"),
        cpp("out_ptr0[static_cast<int64_t>(x1 + 32L*tmp5)] = tmp7;"),
        cpp("tmp7.store(out_ptr0 + static_cast<int64_t>(x1 + 32L*tmp5));"),
    ],
    ids=range(9),
)
def test_a_kernel_whose_threads_may_race_is_never_run_twice(source):
    assert not only_kernel(source).repeats


@pytest.mark.parametrize("name", ["slice_scatter", "select_scatter", "gather"])
def test_writing_a_slice_is_no_race(name):
    assert only_kernel(triton(f"triton_poi_fused_{name}_0")).repeats


@pytest.mark.parametrize(
    ("use", "is_dead"),
    [
        ("triton_poi_fused_0.run(primals_1, buf1, 8, stream=stream0)", True),
        ("extern_kernels.mm(primals_1, primals_1, out=buf1)", True),
        ("buf2 = reinterpret_tensor(buf1, (4, ), (1, ), 4)  # alias", True),
        ("triton_poi_fused_1.run(buf1, 8, stream=stream0)", False),
        ("triton_poi_fused_0.run(buf1, buf1, 8, stream=stream0)", False),
        ("triton_poi_fused_0.run(buf1, primals_1, 8, stream=stream0)", False),
        ("triton_poi_fused_0.run(primals_1, reinterpret_tensor(buf1, (4, ), (1, ), 0), 4)", False),
        ("extern_kernels.addmm(buf1, primals_1, primals_1, out=buf1)", False),
        ("triton_tem_fused_mm_2.run(primals_1, buf1, 1, 1, 1, stream=stream0)", False),
        ("mine_0.run(primals_1, buf1, 8, stream=stream0)", False),
        ("buf2 = reinterpret_tensor(buf1, (4, 2), (2, 1), 0); del buf1  # reuse", False),
    ],
)
@pytest.mark.parametrize("old", ["buf0", "reinterpret_tensor(buf0, (8, ), (1, ), 0)"])
def test_a_reused_buffer_is_blank_only_if_its_first_use_ignores_it(old, use, is_dead):
    later = "triton_poi_fused_0.run(primals_1, buf1, 8, stream=stream0)"
    lines = rewritten(f"buf1 = {old}; del buf0  # reuse\n{use}\n{later}")
    assert [at for at, line in enumerate(lines) if BLANK in line] == [2] * is_dead


def test_a_result_gives_way_after_its_last_use():
    body = "buf0 = f()\nbuf1 = f(buf0)\nbuf2 = f(buf1)"
    assert rewritten(body, "buf2, primals_1, buf0, view(buf0, s0), None, ") == [
        "buf0 = f()",
        "buf1 = f(buf0)",
        f"_result2 = {STAND_IN}(buf0)",
        f"_result3 = {STAND_IN}(view(buf0, s0))",
        "del buf0",
        "buf2 = f(buf1)",
        f"_result0 = {STAND_IN}(buf2)",
        "del buf2",
        "return (_result0, primals_1, _result2, _result3, None)",
    ]


def test_a_result_whose_shape_is_known_only_later_is_kept():
    assert rewritten("buf0 = f()\nu0 = g()", "view(buf0, u0), ")[-1] == "return (view(buf0, u0),)"


def test_backward_and_inference_are_not_rewritten():
    body = "buf1 = buf0; del buf0  # reuse\nextern_kernels.mm(primals_1, primals_1, out=buf1)"
    assert "_elbowroom" not in "".join(rewritten(body, trains=False))


class Launcher:
    """Works on addresses, as Triton does. It writes the last from the first."""

    def __init__(self, name, launches):
        self.name, self.launches = name, launches

    def run(self, *args, stream):
        *tensors, count = args
        self.launches.append((self.name, count, stream))
        arrays = [(ctypes.c_float * count).from_address(one.data_ptr()) for one in tensors]
        np.frombuffer(arrays[-1], "f")[:] = np.frombuffer(arrays[0], "f") * 1.5 + 1


@pytest.mark.parametrize(
    ("middle", "replayed"),
    [
        ("triton_poi_fused_0", True),
        ("triton_poi_fused_scatter_3", False),
        ("triton_red_fused_workspace_4", False),
        ("triton_tem_fused_mm_2", False),
        ("mine_0", False),
    ],
)
def test_launches_are_replayed_with_their_arguments_if_they_are_known(middle, replayed):
    count, launches = ROWS * WIDTH, []
    kernels = KERNELS + triton("triton_poi_fused_scatter_3")
    kernels += triton("triton_red_fused_workspace_4", "in_ptr0, ws_ptr")
    body = f"""
        buf5 = empty_strided_cuda(({count}, ), (1, ), torch.float32)
        triton_poi_fused_0.run(primals_1, buf5, {count}, stream=stream0)
        buf0 = empty_strided_cuda(({count}, ), (1, ), torch.float32)
        triton_poi_fused_0.run(primals_1, buf0, {count}, stream=stream0)
        buf1 = buf0; del buf0  # reuse
        triton_poi_fused_1.run(buf1, {count}, stream=stream0)
        buf2 = empty_strided_cuda(({count}, ), (1, ), torch.float32)
        {middle}.run(buf1, buf2, {count}, stream=stream0)
        buf3 = buf1; del buf1  # reuse
        triton_poi_fused_0.run(buf2, buf3, {count}, stream=stream0)
        buf4 = empty_strided_cuda(({count}, ), (1, ), torch.float32)
        triton_poi_fused_0.run(buf3, buf4, {count}, stream=stream0)
    """
    source, guards = module(kernels, body, "buf2, buf3, buf4, buf5, "), torch._C._dynamo.guards
    card = SimpleNamespace(_DeviceGuard=nullcontext, set_device=int)
    names = {
        "async_compile": SimpleNamespace(triton=lambda name, *_, **__: Launcher(name, launches)),
        "torch": SimpleNamespace(cuda=card, float32=torch.float32),
        "get_raw_stream": lambda index: 7,
        "empty_strided_cpu": guards._empty_strided_cpu,
        "empty_strided_cuda": guards._empty_strided_cpu,
        "reinterpret_tensor": guards._reinterpret_tensor,
    }
    exec(source, names)
    x, call = torch.randn(count), names["call"]
    plain, once = bits(call([x])), launches.copy()
    launches.clear()
    with storm() as fit, torch.no_grad():
        twin = compiled._twin(native(), call.__func__, source, True)
        results = compiled._run_call(native(), twin, True, None, names["runner"], [x])
        assert launches == once
        same = bits([one.clone() for one in results]) == plain
    assert same
    assert fit.report.evictions > 0
    assert set(launches) == set(once)
    assert launches.count(once[0]) > once.count(once[0])
    assert (launches.count(once[3]) > once.count(once[3])) == replayed
