"""What is particular to CUDA. apart/caching_allocator has the allocator's logic, with no card."""

import ctypes
from contextlib import nullcontext

import pytest
import torch
from fake_card import MIB, compiled
from support import ACTIVATION, Tower, assert_identical, check, needs_cuda, observe, storm, train
from torch import nn

import elbowroom as er
from elbowroom.torch.private import backend_only

ROWS = 1 << 18


@pytest.fixture
def beside_a_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


def test_beside_a_card_cpu_work_is_limited_only_once_it_trains(beside_a_card):
    model = Tower()
    with er.budget(extra=12 * ACTIVATION) as fit:
        torch.ones(100 * ACTIVATION)
        model().backward()
    assert fit.report.evictions > 0


@pytest.mark.parametrize("device", [None, "cuda:0"])
@pytest.mark.parametrize(
    ("backend", "setting"),
    [
        ("cudaMallocAsync", "backend:cudaMallocAsync in PYTORCH_CUDA_ALLOC_CONF"),
        ("pluggable", "change_current_allocator"),
        ("native", "PYTORCH_NO_CUDA_MEMORY_CACHING"),
        ("native", "PYTORCH_NO_HIP_MEMORY_CACHING"),
    ],
)
def test_an_allocator_that_cannot_be_followed_is_refused_on_entry(
    backend, setting, device, beside_a_card, monkeypatch
):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: backend)
    if backend == "native":
        monkeypatch.setenv(setting, "1")
    with pytest.raises(ValueError, match=setting) as caught, er.budget("1GB", device=device):
        pytest.fail("the block ran")
    assert isinstance(caught.value, er.Error)
    train(Tower(), fit := er.budget(extra=12 * ACTIVATION, device="cpu"))
    assert fit.report.evictions > 0


@pytest.mark.parametrize(
    ("call", "answer", "cause"),
    [
        ("torch.cuda.is_current_stream_capturing", True, "while a CUDA graph is captured"),
        ("elbowroom.torch.private.is_caching", False, r"caching_allocator_enable\(False\)"),
    ],
)
def test_so_is_a_capture_or_an_allocator_that_is_off(
    call, answer, cause, beside_a_card, monkeypatch
):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    monkeypatch.setattr("elbowroom.torch.private.is_caching", lambda: True)
    monkeypatch.setattr(call, lambda: answer)
    with pytest.raises(ValueError, match=cause), er.budget("1GB"):
        pytest.fail("the block ran")


@pytest.mark.long
def test_the_settings_of_cuda_libraries_are_replayed_and_put_back(tmp_path):
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    unusual = {
        (matmul, "fp32_precision"): "tf32",
        (matmul, "allow_bf16_reduced_precision_reduction"): False,
        (matmul, "allow_fp16_reduced_precision_reduction"): False,
        (matmul, "allow_fp16_accumulation"): True,
        (cudnn.conv, "fp32_precision"): "ieee",
        (cudnn.rnn, "fp32_precision"): "ieee",
        **{
            (cudnn, name): not getattr(cudnn, name)
            for name in ("enabled", "benchmark", "deterministic")
        },
    }

    def read():
        return {setting: getattr(*setting) for setting in unusual}

    def write(settings):
        for setting, value in settings.items():
            setattr(*setting, value)

    usual, seen = read(), []
    stages = lambda: write(unusual), lambda: write(usual), lambda: seen.append(read())
    compiled("cuda_settings", tmp_path).replay(*map(ctypes.CFUNCTYPE(None), stages))
    assert (seen, read()) == ([unusual], usual)


@needs_cuda
def test_a_replay_runs_under_the_library_settings_of_its_forward():
    matmul = torch.backends.cuda.matmul

    def step(model, scope):
        with scope:
            usual, matmul.fp32_precision = matmul.fp32_precision, "tf32"
            try:
                loss = model()
            finally:
                matmul.fp32_precision = usual
            loss.backward()
            assert matmul.fp32_precision == usual

    check(lambda: Tower(rows=ROWS), step, share=0.2, device="cuda")


@needs_cuda
@pytest.mark.parametrize("expandable", [False, True])
def test_the_cards_own_error_means_evict_and_retry(expandable, python):
    python(
        """
        from contextlib import nullcontext
        import torch, elbowroom as er
        from support import Tower, assert_identical, observe, train

        def build():
            return Tower(torch.nn.Dropout(0.1), depth=24, rows=1 << 18)

        peak, plain = observe(build, train, nullcontext(), "cuda")
        torch.cuda.empty_cache()
        room = torch.cuda.memory_reserved() + peak // 2
        torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
        assert_identical(observe(build, train, fit := er.budget(extra="1TB"), "cuda")[1], plain)
        assert fit.report.evictions > 0
        assert torch.cuda.memory_stats()["num_ooms"] > 0
        """,
        PYTORCH_CUDA_ALLOC_CONF=f"expandable_segments:{expandable}",
    )


@needs_cuda
def test_the_asynchronous_allocator_is_refused(python):
    source = "import elbowroom as er\nwith er.budget('1GB'): pass"
    done = python(source, code=1, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    assert "Remove backend:cudaMallocAsync" in done.stderr


@needs_cuda
def test_limit_holds_reserved_bytes_and_leaves_the_counters_alone():
    model = Tower(nn.Dropout(0.1), depth=24, rows=ROWS).cuda()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    limit = torch.cuda.memory_reserved() + 700 * MIB
    train(model, fit := er.budget(limit))
    assert fit.report.evictions > 0
    assert fit.report.peak_bytes == torch.cuda.max_memory_reserved() <= limit
    assert torch.cuda.get_per_process_memory_fraction() == 1
    with fit:
        torch.ones(1, device="cuda")
    assert torch.cuda.max_memory_reserved() > limit - 200 * MIB


@needs_cuda
def test_autocast_attention_and_batch_norm_on_a_card():
    def middle(h):
        heads = h.view(-1, 4, 64, 32)
        with torch.autocast("cuda", torch.bfloat16):
            seen = nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1)
        return nn.functional.batch_norm(seen.float().reshape(h.shape), None, None, training=True)

    check(lambda: Tower(middle, rows=ROWS), device="cuda")


@needs_cuda
def test_work_on_a_side_stream_is_kept():
    side = torch.cuda.Stream()

    def middle(h):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            out = h.sin()
        torch.cuda.current_stream().wait_stream(side)
        return out

    check(lambda: Tower(middle, rows=ROWS), share=0.8, device="cuda")


@needs_cuda
def test_a_replayed_dropout_does_not_reseed_that_of_a_recurrent_layer():
    class Recurrent(Tower):
        def __init__(self):
            super().__init__(nn.Dropout(0.1), rows=ROWS)
            self.lstm = nn.LSTM(32, 32, 2, dropout=0.5)

        def forward(self):
            return super().forward() + self.lstm(self.x[:64].view(8, 8, 32))[0].sum()

    check(Recurrent, lambda model, scope: [train(model, scope) for _ in range(3)], device="cuda")


@needs_cuda
def test_a_capture_inside_a_block_is_left_alone():
    def step(model, scope):
        graph, x = torch.cuda.CUDAGraph(), torch.ones(32, device="cuda")
        with scope:
            loss = model()
            with torch.cuda.graph(graph):
                scale = nn.functional.dropout(x.sin()).sum()
            graph.replay()
            (loss * scale).backward()

    def build():
        return Tower(nn.Dropout(0.1), rows=ROWS)

    ours = observe(build, step, storm(fit := er.budget(extra="1TB")), "cuda")[1]
    assert_identical(ours, observe(build, step, nullcontext(), "cuda")[1])
    assert fit.report.evictions > 0


@needs_cuda
def test_a_graph_that_overwrites_its_outputs_under_an_evicted_tensor_is_noticed():
    x = torch.randn(1024, 32, device="cuda")
    graphed = torch.cuda.make_graphed_callables(nn.Linear(32, 32).cuda(), (x.clone(),))
    with storm(er.budget(extra="1TB", device="cuda")) as fit:
        (graphed(x) + 1).sin().sum().backward()
        loss = (graphed(x) + 1).sin().sum()
        graphed(-x)
        with pytest.raises(er.CannotRecompute, match="CUDA graph"):
            loss.backward()
    assert fit.report.recomputed_ops > 0


@needs_cuda
def test_blocks_compiled_to_reduce_overhead():
    middle = torch.compile(lambda h: h.sin() * 2, mode="reduce-overhead")

    def step(model, scope):
        torch.compiler.cudagraph_mark_step_begin()
        return train(model, scope)

    def build():
        return Tower(middle, depth=6, rows=ROWS)

    plain, fit = observe(build, step, nullcontext(), "cuda")[1], er.budget(extra="1TB")
    for _ in range(4):  # a warm-up, a capture and replays
        assert_identical(observe(build, step, storm(fit), "cuda")[1], plain)
        assert fit.report.evictions > 0


@needs_cuda
def test_what_a_raw_kernel_fills_on_a_side_stream_is_offloaded_only_after_that(instant_tier):
    side = torch.cuda.Stream()

    class Late(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            kept = torch.empty_like(x)
            ctx.save_for_backward(kept)
            kept.data_ptr()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side), backend_only():
                torch.cuda._sleep(1 << 24)
                kept.fill_(0.5)
            return x * 0.5

        @staticmethod
        def backward(ctx, gradient):
            torch.cuda.current_stream().wait_stream(side)
            return gradient * ctx.saved_tensors[0]

    report = check(lambda: Tower(Late.apply, rows=ROWS), share=0.3, device="cuda", offload="host")
    assert report.offloaded_bytes > 0


@needs_cuda
@pytest.mark.parametrize("benchmark", [False, True])
def test_convolutions_give_the_plain_result(benchmark, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", benchmark)
    kernel = torch.full((4, 4, 3, 3), 0.02, device="cuda")

    def blur(h):
        return nn.functional.conv2d(h.view(-1, 4, 32, 32), kernel, padding=1).view_as(h).sin()

    def build():
        return Tower(blur, rows=ROWS)

    plain, fit = observe(build, train, nullcontext(), "cuda")[1], er.budget(extra="1TB")
    assert_identical(observe(build, train, storm(fit), "cuda")[1], plain)
    assert fit.report.recomputed_ops > 0
