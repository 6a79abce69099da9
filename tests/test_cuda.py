"""What is particular to CUDA. apart/caching_allocator has the allocator's logic, with no card."""

import ctypes

import pytest
import torch
from fake_card import MIB, compiled
from support import ACTIVATION, Tower, check, needs_cuda, train
from torch import nn

import elbowroom as er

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
