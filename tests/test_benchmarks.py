"""The benchmarks at tiny sizes: their rows and their plot, never their times."""

import gc
import json
from copy import deepcopy
from dataclasses import replace
from xml.etree import ElementTree

import cards
import contenders
import frontier
import jobs
import largest_batch
import logits
import measure
import peers
import plot
import pytest
import results
import tables
import targets
import torch
import workloads
from results import CHECKPOINTING, CHECKPOINTING_LIMIT, TWICE_PLAIN, WHOLE_CARD, Result, Run
from torch import nn

import elbowroom as er

TINY = {
    "gpt2": {"width": 16, "tokens": 8},
    "llama": {"width": 16, "tokens": 8},
    "vit": {"width": 16, "pixels": 32},
    "resnet": {"width": 4, "pixels": 32},
    "unet": {"width": 8, "pixels": 8},
    "chain": {"width": 8},
    "lstm": {"width": 8},
    "fused_lstm": {"width": 8, "steps": 16},
}
CHAIN = {"layers": 9, "batch": 512, "width": 16}


@pytest.fixture(autouse=True)
def quick_collections():
    """Garbage is collected before each peak, which is slow with Transformers imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def measured():
    gc.freeze()  # this runs before `quick_collections`, which undoes it
    return frontier.compare("chain", workloads.build("chain", **CHAIN), rounds=1, **CHAIN)


@pytest.fixture
def made_up():
    return Result(
        workload="toy",
        device="cuda",
        machine="A card",
        sizes={},
        rounds=1,
        base_seconds=1,
        peers=[
            Run("plain", peak=1000, time=1, identical=True),
            Run("slow", peak=600, time=1.5),
            Run("quick", peak=400, time=1.2),
            Run("broken", error="not supported"),
        ],
        ours=[
            Run("slow", 600, peak=590, time=1.3, identical=True),
            Run("quick", 400, peak=400, time=1.1, identical=True),
            Run("half", 500, error="no room", out_of_memory=True),
            Run("tight", 300, peak=301, time=2, identical=False),
            Run("tiny", 100, error="no room", out_of_memory=True),
            Run("odd", 200, error="cannot recompute"),
        ],
    )


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_checkpointing_a_workload_runs_its_blocks_again_for_the_same_gradients(name):
    workload = workloads.build(name, layers=2, batch=2, **TINY[name])
    calls = []
    for block in workload.blocks:
        next(block.children()).register_forward_pre_hook(lambda *_: calls.append(None))

    def observe(peer):
        calls.clear()
        measure.seconds(workload, peer(workload))
        return len(calls), measure.gradient_bits(workload)

    once, expected = observe(peers.plain)
    assert once >= 2
    assert None not in expected
    assert observe(peers.checkpoint_all) == (2 * once, expected)
    assert observe(peers.plain) == (once, expected)


def test_we_get_the_peak_of_each_peer_and_hold_it(measured):
    plain, *others = measured.peers
    assert [peer.name for peer in others] == list(peers.EAGER)
    assert {run.name: run.budget for run in measured.ours} == {
        **{peer.name: peer.peak for peer in others},
        "50% of plain": plain.peak // 2,
        "30% of plain": plain.peak * 3 // 10,
        "twice plain": plain.peak * 2,
    }
    held = [run for run in measured.ours if not run.error]
    assert any(run.peak < plain.peak for run in held)
    assert all(run.peak <= run.budget and run.identical for run in held)


def test_a_refusal_and_other_gradients_are_noticed():
    workload = workloads.build("chain", **CHAIN)
    refused = contenders.Contender(workload, peers.ours(workload, 1000), "tiny", 1000)
    refused.qualify(None, warm_ups=1)
    assert refused.run.out_of_memory

    expected = contenders.reference(workload)
    wrong = contenders.Contender(workload, lambda: (workload.loss() * 1.001).backward(), "wrong")
    wrong.qualify(expected, warm_ups=1)
    assert wrong.run.identical is False


def test_work_counts_each_kernel_once_under_a_budget():
    workload = workloads.build("chain", **CHAIN)
    for step in (peers.plain(workload), peers.ours(workload, 1 << 30)):
        measure.seconds(workload, step)
        times = measure.kernel_times(workload, step)
        assert sum(len(calls) for (name, _), calls in times.items() if name == "aten::tanh") == 9


def test_the_losses_agree_and_ours_take_less_than_plain():
    plain, *others, exact, inexact = logits.compare("cpu", "float32", 512, 8, 2003)
    assert others
    assert all(error < 1e-5 for *_, error in (*others, inexact))
    assert exact[3] == 0
    assert inexact[1] < exact[1] < plain[1]


def test_work_has_one_price_for_all():
    assert measure.work([{"mm": [2], "add": [1]}, {"mm": [4, 90]}]) == [5, 8]


def test_the_table_marks_losses_refusals_and_broken_promises(made_up):
    rows = [line for line in tables.budgets(made_up).splitlines() if line.startswith("| ")]
    assert rows[1:] == [
        "| Slow | 60.0% | 1.50 | 59.0% | 1.30 | Identical | **Loses to quick** |",
        "| Quick | 40.0% | 1.20 | 40.0% | 1.10 | Identical |  |",
        "| Broken | Fails |  |  |  |  |  |",
        "| Half |  |  | **Refused** |  |  | **Loses to quick** |",
        "| Tight |  |  | 30.1% | 2.00 | Differ | **Over budget, gradients differ** |",
        "| Tiny |  |  | **Refused** |  |  |  |",
        "| Odd |  |  | Fails |  |  | **Fails** |",
    ]


def test_the_summary_marks_a_loss_to_the_peer_of_the_row(made_up):
    made_up.ours[1].time = 1.25
    header, _, row = tables.summary([made_up]).splitlines()
    assert header.startswith("| Model | Slow | Quick | Half |")
    assert row.startswith("| toy | 60%: 1.50 / 1.30 | 40%: 1.20 / **1.25** | Refused |")


@pytest.mark.parametrize(
    ("row", "change", "met"),
    [
        (TWICE_PLAIN, {}, [True, True, True]),
        (TWICE_PLAIN, {"time": 1.021}, [False, True, True]),
        (WHOLE_CARD, {"time": 1.021}, [False, True, True]),
        (CHECKPOINTING, {"time": 1.26}, [True, False, True]),
        (CHECKPOINTING, {"error": "no room"}, [True, False, True]),
        (CHECKPOINTING_LIMIT, {"retries": 2}, [True, True, False]),
        (CHECKPOINTING_LIMIT, {"error": "no room", "retries": None}, [True, True, False]),
    ],
)
def test_each_target_is_judged_at_its_edge(made_up, row, change, met):
    made_up.peers[1:] = [Run(CHECKPOINTING, time=1.5)]
    times = {TWICE_PLAIN: 1.02, WHOLE_CARD: 1.02, CHECKPOINTING: 1.25, CHECKPOINTING_LIMIT: 2}
    runs = [Run(name, time=time, retries=1) for name, time in times.items()]
    made_up.ours = [replace(run, **change) if run.name == row else run for run in runs]
    assert [verdict.met for verdict in targets.judge(made_up)] == met


def test_results_are_read_back_only_in_their_own_format(measured, tmp_path):
    results.save(measured, tmp_path)
    assert results.load(tmp_path / "cpu") == [measured]
    (tmp_path / "cpu" / "old.json").write_text(json.dumps({"format": 0}))
    with pytest.raises(SystemExit, match=r"old\.json is not in format"):
        results.load(tmp_path / "cpu")
    with pytest.raises(SystemExit, match="no results"):
        results.load(results.folder_of("cuda:0", root=tmp_path))


def test_the_plot_has_a_panel_for_each_workload(measured, made_up, tmp_path):
    figure = plot.draw([measured, made_up], tmp_path / "frontier.svg")
    assert ElementTree.parse(tmp_path / "frontier.svg").getroot().tag.endswith("svg")
    titles = [axes.get_title("left") for axes in figure.axes]
    assert titles == ["chain, layers 9, batch 512, width 16", "toy"]
    toy = figure.axes[1]
    assert toy.lines[0].get_xydata().tolist() == [[0.301, 2], [0.4, 1.1], [0.59, 1.3]]
    assert [text.get_text() for text in toy.texts] == ["plain", "slow", "quick"]


def test_the_search_for_a_large_batch_ends_when_it_is_close():
    tried = []
    found = largest_batch.search(lambda n: tried.append(n) or (1 if n <= 3000 else None), 1, 2000)
    assert 3000 / (1 + largest_batch.CLOSE) <= found <= 3000
    assert len(tried) < 9


@pytest.mark.parametrize("start", [1, 7, 200])
@pytest.mark.parametrize("answer", [0, 1, 2, 37])
@pytest.mark.parametrize("refuses", [False, True])
def test_the_search_sees_that_n_fits_and_the_next_does_not(start, answer, refuses):
    tried, memory = [], 1005 + 10 * answer

    def need(batch):
        tried.append(batch)
        nbytes = max(1000 + 10 * batch, memory - 1)  # flat while gradients set the peak
        return None if refuses and nbytes > memory else nbytes

    assert largest_batch.search(need, memory, start) == answer
    assert {answer, answer + 1} - {0} <= set(tried)
    assert len(set(tried)) == len(tried) < 16


def test_the_largest_batch_grows_when_memory_is_saved():
    workload = workloads.build("unet", layers=2, batch=1, width=16, pixels=32)
    memory = er.parse_size("4MB")
    found = largest_batch.compare(workload, memory)
    batches = {one.method: one.batch for one in found}
    assert min(batches["checkpoint all"], batches["elbowroom"]) > batches["plain"] > 0
    assert all(0 < one.nbytes <= memory and not one.exceeded for one in found)
    assert f"| elbowroom | {found[-1].batch} |" in tables.batches(found)


def test_a_budget_that_is_passed_in_silence_is_no_fit(monkeypatch):
    monkeypatch.setenv("ELBOWROOM_DISABLE", "1")
    workload = workloads.build("chain", layers=2, batch=1, width=16)
    found = largest_batch.largest("elbowroom", workload, er.parse_size("8KB"))
    assert min(found.exceeded) == found.batch + 1
    assert "**over budget**" in tables.batches([found])


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.long
def test_inductor_compiles_a_graph_for_each_budget_and_its_buffers_count():
    torch.compiler.reset()
    rows, wide, depth = 1024, 64, 6
    block = nn.Sequential(nn.Linear(4, wide, bias=False), nn.ReLU(), nn.Linear(wide, 4, bias=False))
    model = nn.Sequential(*(deepcopy(block) for _ in range(depth)))
    inputs = (torch.randn(rows, 4),)
    workload = workloads.Workload(model, [], lambda x: model(x).sum(), None, inputs)
    parameters, peaks = list(model.parameters()), []
    expected = torch.autograd.grad(workload.loss(), parameters)
    with torch._inductor.config.patch(compile_threads=1):
        for step in [make(workload) for make in [*peers.COMPILED.values()][::2]]:
            measure.seconds(workload, step)
            peaks.append(measure.peak(workload, step))
            torch.testing.assert_close(tuple(one.grad for one in parameters), expected)
    assert peaks[0] >= depth * rows * wide * 4  # the result of each ReLU
    assert peaks[1] < 0.8 * peaks[0]


@pytest.mark.parametrize("name", jobs.JOBS)
def test_a_tiny_job_repeats_its_gradients_in_the_peak_of_checkpointing(name):
    workload = jobs.build(name, tiny=True)
    makers, expected = {CHECKPOINTING: peers.checkpoint_all}, contenders.reference(workload)
    (peer,), (ours,) = frontier.line_up(workload, makers, expected)
    assert any(expected[0])
    assert peer.run.identical
    assert ours.run.identical
    assert ours.run.peak <= peer.run.peak < measure.peak(workload, peers.plain(workload))


def test_the_command_saves_and_judges_a_tiny_job(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(measure, "prepare", lambda device: None)  # it would outlast the test
    options = ["--tiny", "--rounds=1", "--layers=2", f"--results={tmp_path}"]
    assert frontier.main(["llama-1b", *options]) == 0
    (result,) = results.load(tmp_path / "cpu-tiny")
    assert capsys.readouterr().out == tables.report(result) + "\n"
    assert [run.name for run in result.peers if run.identical] == [
        "plain",
        *peers.EAGER,
        "save_on_cpu",
    ]
    batches = {one.method: one.batch for one in result.batches}
    assert batches["elbowroom"] > batches["plain"] == jobs.TINY_DECODER["batch"]
    assert [verdict.met is None for verdict in targets.judge(result)] == [False, False, True]


def test_every_contender_is_timed_on_the_same_new_lengths():
    workload = jobs.build("sft", tiny=True, layers=1)
    seen = {1: [], contenders.LEARNING_STEPS: []}

    def warmed_up(steps):
        def step():
            seen[steps].append(workload.arguments()[0].shape[1])

        contender = contenders.Contender(workload, step, "")
        contender.qualify(None, steps)
        return contender

    contenders.compare_time([warmed_up(steps) for steps in seen], rounds=4)
    peer, ours = seen.values()
    assert peer[-5:] == ours[-5:]
    assert peer[-5] == max(workload.lengths)  # for the peak
    assert len(set(ours)) == len(ours)


def test_save_on_cpu_stops_before_it_fills_the_host(monkeypatch):
    workload = workloads.build("chain", **CHAIN)
    monkeypatch.setattr(peers.host, "free", lambda: 8 * workload.inputs[0].nbytes)
    with pytest.raises(torch.OutOfMemoryError, match="would pin"):
        peers.save_on_cpu(workload)()


class Counters:
    """The counters of `torch.cuda` for steps that run on the CPU, of which each retries once.

    The plain step reserves more than the others, and its segments stay until they are given back.
    """

    PLAIN, OTHERS, TOTAL = 96 << 30, 64 << 30, 128 << 30

    def __init__(self):
        self.reserved = self.peak = self.retries = 0
        self.fraction, self.plain_fits, self.switches = 1.0, True, set()

    def plain(self, workload):
        def step():
            if not self.plain_fits:
                raise torch.OutOfMemoryError("CUDA out of memory")
            self.reserve(self.PLAIN)
            workload.loss().backward()

        return step

    def reserve(self, nbytes):
        self.reserved = max(self.reserved, nbytes)
        self.peak = max(self.peak, self.reserved)

    def on_forward(self):
        self.reserve(self.OTHERS)
        self.retries += 1
        self.switches.add(switches())

    def calls(self):
        return {
            "empty_cache": lambda: setattr(self, "reserved", 0),
            "reset_peak_memory_stats": lambda _: setattr(self, "peak", self.reserved),
            "memory_reserved": lambda _: self.reserved,
            "max_memory_reserved": lambda _: self.peak,
            "memory_stats": lambda _: {"num_alloc_retries": self.retries},
            "mem_get_info": lambda _: (self.TOTAL - self.reserved, self.TOTAL),
            "get_per_process_memory_fraction": lambda _: self.fraction,
            "set_per_process_memory_fraction": lambda share, _: setattr(self, "fraction", share),
        }


def switches():
    return torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark


@pytest.fixture
def counters(monkeypatch):
    counters, chain = Counters(), workloads.build("chain", layers=4, batch=512, width=16)
    chain.model.register_forward_pre_hook(lambda *_: counters.on_forward())
    for name, call in counters.calls().items():
        monkeypatch.setattr(torch.cuda, name, call)

    def ours(workload, extra=None, offload=None, limit=None, step=None):
        return er.budget(extra=extra or "1GB", device="cpu")(lambda: workload.loss().backward())

    monkeypatch.setattr(peers, "plain", counters.plain)
    monkeypatch.setattr(peers, "ours", ours)
    monkeypatch.setattr(peers, "EAGER", {CHECKPOINTING: peers.checkpoint_all})
    monkeypatch.setattr(cards, "of", lambda workload: cards.Card("cuda:0"))
    counters.workload = replace(chain, cudnn_benchmark=True)
    return counters


def test_on_a_card_each_contender_has_its_own_reserved_peak_and_retries(counters):
    before = switches()
    result = frontier.compare("chain", counters.workload, rounds=3)
    plain, *others = [run for run in result.peers + result.ours if not run.error]
    assert plain.reserved == counters.PLAIN
    assert {(run.reserved, run.retries, run.identical) for run in others} == {
        (counters.OTHERS, 3, True)
    }
    limits = {run.name: run.budget for run in others if run.limit}
    assert limits == {CHECKPOINTING_LIMIT: counters.OTHERS, WHOLE_CARD: counters.TOTAL}
    assert targets.judge(result)[2].met is False
    assert "| Our reserved | Our time | Our retries |" in tables.report(result)
    assert all(one.batch for one in largest_batch.compare(counters.workload, 64 << 10))
    assert counters.switches == {(True, True), (False, True)}
    assert (switches(), counters.fraction) == (before, 1)


def test_where_the_plain_step_does_not_fit_checkpointing_is_the_base(counters, tmp_path):
    counters.plain_fits = False
    result = frontier.compare("chain", counters.workload, rounds=1)
    assert (result.base.name, result.base.time) == (CHECKPOINTING, 1)
    assert result.ours[-1].identical
    assert not result.is_broken
    assert [verdict.met for verdict in targets.judge(result)] == [None, None, True]
    assert "| Plain | Out of memory |" in tables.report(result)
    (axes,) = plot.draw([result], tmp_path / "frontier.svg").axes
    assert axes.get_title("left") == "chain, against checkpoint all"


def test_a_job_with_no_deterministic_kernel_is_timed_but_not_compared(counters):
    def on_forward():
        if torch.are_deterministic_algorithms_enabled():
            raise RuntimeError("does not have a deterministic implementation")

    counters.on_forward = on_forward
    result = frontier.compare("chain", counters.workload, rounds=1)
    assert {run.identical for run in result.ours} == {None}
    assert result.ours[-1].time
    assert not result.is_broken
    assert "| Not compared |" in tables.report(result)
