"""The benchmarks at tiny sizes: their rows and their plot, never their times."""

import gc
import json
from xml.etree import ElementTree

import frontier
import largest_batch
import measure
import peers
import plot
import pytest
import results
import workloads
from results import Result, Run

import elbowroom as er

TINY = {
    "gpt2": {"width": 16, "tokens": 8},
    "llama": {"width": 16, "tokens": 8},
    "vit": {"width": 16, "pixels": 32},
    "resnet": {"width": 4, "pixels": 32},
    "unet": {"width": 8, "pixels": 8},
    "chain": {"width": 8},
    "lstm": {"width": 8},
}
CHAIN = {"layers": 9, "batch": 512, "width": 16}


@pytest.fixture(scope="module")
def quick_collections():
    """Garbage is collected before each peak, which is slow with Transformers imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def measured(quick_collections):
    return frontier.compare("chain", rounds=1, **CHAIN)


@pytest.fixture
def made_up():
    return Result(
        workload="toy",
        device="cuda",
        machine="A card",
        sizes={},
        rounds=1,
        plain_seconds=1,
        peers=[
            Run("plain", peak=1000, time=1, identical=True),
            Run("slow", peak=600, time=1.5),
            Run("quick", peak=400, time=1.2),
            Run("broken", error="not supported"),
        ],
        ours=[
            Run("slow", 600, peak=590, time=1.3, identical=True),
            Run("quick", 400, peak=400, time=1.1, identical=True),
            Run("half", 500, error="no room"),
            Run("tight", 300, peak=301, time=2, identical=False),
            Run("tiny", 100, error="no room"),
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
    refused = frontier.Contender(workload, peers.ours(workload, 1000), "tiny", 1000)
    refused.qualify([], warm_ups=1)
    assert "out of memory" in refused.run.error

    measure.seconds(workload, peers.plain(workload))
    expected = measure.gradient_bits(workload)
    wrong = frontier.Contender(workload, lambda: (workload.loss() * 1.001).backward(), "wrong")
    wrong.qualify(expected, warm_ups=1)
    assert wrong.run.identical is False


def test_work_counts_each_kernel_once_under_a_budget():
    workload = workloads.build("chain", **CHAIN)
    for step in (peers.plain(workload), peers.ours(workload, 1 << 30)):
        measure.seconds(workload, step)
        times = measure.kernel_times(workload, step)
        assert sum(len(calls) for (name, _), calls in times.items() if name == "aten::tanh") == 9


def test_work_has_one_price_for_all():
    assert measure.work([{"mm": [2], "add": [1]}, {"mm": [4, 90]}]) == [5, 8]


def test_the_table_marks_losses_refusals_and_broken_promises(made_up):
    rows = [line for line in results.table(made_up).splitlines() if line.startswith("| ")]
    assert rows[1:] == [
        "| Slow | 60.0% | 1.50 | 59.0% | 1.30 | Identical | **Loses to quick** |",
        "| Quick | 40.0% | 1.20 | 40.0% | 1.10 | Identical |  |",
        "| Broken | Fails |  |  |  |  |  |",
        "| Half |  |  | **Refused** |  |  | **Loses to quick** |",
        "| Tight |  |  | 30.1% | 2.00 | Differ | **Over budget, gradients differ** |",
        "| Tiny |  |  | **Refused** |  |  |  |",
    ]


def test_results_are_read_back_only_in_their_own_format(measured, tmp_path):
    results.save(measured, tmp_path)
    assert results.load("cpu", tmp_path) == [measured]
    (tmp_path / "cpu" / "old.json").write_text(json.dumps({"format": 0}))
    with pytest.raises(SystemExit, match=r"old\.json is not in format"):
        results.load("cpu", tmp_path)
    with pytest.raises(SystemExit, match="no results"):
        results.load("cuda:0", tmp_path)


def test_the_plot_has_a_panel_for_each_workload(measured, made_up, tmp_path):
    figure = plot.draw([measured, made_up], tmp_path / "frontier.svg")
    assert ElementTree.parse(tmp_path / "frontier.svg").getroot().tag.endswith("svg")
    titles = [axes.get_title("left") for axes in figure.axes]
    assert titles == ["chain, layers 9, batch 512, width 16", "toy"]
    toy = figure.axes[1]
    assert toy.lines[0].get_xydata().tolist() == [[0.301, 2], [0.4, 1.1], [0.59, 1.3]]
    assert [text.get_text() for text in toy.texts] == ["plain", "slow", "quick"]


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


def test_the_largest_batch_grows_when_memory_is_saved(quick_collections):
    workload = workloads.build("unet", layers=2, batch=1, width=16, pixels=32)
    memory = er.parse_size("4MB")
    plain, *others = found = largest_batch.compare(workload, memory, rounds=1)
    assert all(one.batch > plain.batch > 0 for one in others)
    assert all(0 < one.nbytes <= memory and not one.exceeded for one in found)
    assert f"| elbowroom | {found[-1].batch} |" in largest_batch.table(found)


def test_a_budget_that_is_passed_in_silence_is_no_fit(quick_collections, monkeypatch):
    monkeypatch.setenv("ELBOWROOM_DISABLE", "1")
    workload = workloads.build("chain", layers=2, batch=1, width=16)
    found = largest_batch.largest("elbowroom", workload, er.parse_size("8KB"), rounds=1)
    assert min(found.exceeded) == found.batch + 1
    assert "**over budget**" in largest_batch.table([found])
