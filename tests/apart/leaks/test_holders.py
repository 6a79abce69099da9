import functools
import gc
import sys
import threading
import weakref
from collections import OrderedDict, namedtuple
from types import SimpleNamespace

import numpy as np
import torch
from support import Tower, bits, collector_off
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import elbowroom as er

GLOBAL = []


class Slotted:
    __slots__ = ("empty", "slot")
    shared = None

    def method(self):
        pass


def test_every_kind_of_reference_has_a_path(monkeypatch):
    x = torch.ones(4)
    trainer = SimpleNamespace(history={"loss": [0, 1, 2, x]})
    alias = trainer.history
    slotted = Slotted()
    slotted.slot = x
    keyed = OrderedDict({x: 1, (1, "a"): x, Slotted: x})
    pair = namedtuple("Pair", "a b")(0, x)
    members = {x}
    bound = functools.partial(print, end=x)
    model = nn.Sequential(nn.ModuleDict({"head": nn.Identity()}))
    model[0].head.register_buffer("mean", x)
    leaf = torch.ones(4, requires_grad=True)
    leaf.grad = x
    loss = (leaf * x).sum()
    array = x.numpy()
    row = x[:1]
    monkeypatch.setattr(Slotted, "shared", x)
    GLOBAL.append(x)

    def close(value, default=x):
        return lambda: value

    def generate(value):
        yield

    def fail(value):
        raise KeyError

    closure, generator = close(x), generate(x)
    try:
        fail(x)
    except KeyError as error:
        caught = error
    name = "test_every_kind_of_reference_has_a_path"
    found = er.holders(x)
    GLOBAL.clear()
    assert found[0] == "x"
    assert sorted(found) == sorted(
        [
            "x",
            "trainer.history['loss'][3]",
            "alias['loss'][3]",
            "slotted.slot",
            "keyed.<key 0>",
            "keyed[(1, 'a')]",
            "keyed[<type 2>]",
            "pair[1]",
            "members.<Tensor 0>",
            "bound.keywords['end']",
            "model[0].head.mean",
            "leaf.grad",
            "loss.grad_fn.<AccumulateGrad>.variable.grad",
            "loss.grad_fn.<MulBackward0>.saved_other",
            "array.base (same memory)",
            "row (same memory)",
            "Slotted.shared",
            "GLOBAL[0]",
            "close.__defaults__[0]",
            "closure.<closure of <lambda>>.value",
            f"generator.<locals of {name}.generate>.value",
            f"caught.__traceback__.<locals of {name}.fail>.value",
        ]
    )
    del alias, keyed, pair, members, bound, loss, array, row, closure, generator, caught


def test_calls_above_other_threads_and_libraries_say_whose_variable_it_is(monkeypatch):
    def work(batch):
        started.set()
        done.wait()

    def ask(thing):
        return er.holders(thing)

    started, done, text = threading.Event(), threading.Event(), "any object " + str(id(work))
    thread = threading.Thread(target=work, args=[text])
    monkeypatch.setattr(torch.nn.init, "kept", [text], raising=False)
    thread.start()
    started.wait()
    try:
        found = ask(text)
    finally:
        done.set()
    name = "test_calls_above_other_threads_and_libraries_say_whose_variable_it_is"
    wanted = "thing", f"<locals of {name}>.text", f"<locals of {name}.work>.batch"
    assert found[:3] == list(wanted)
    assert "torch.nn.init.kept[0]" in found


def test_a_cycle_that_only_waits_for_the_collector():
    with collector_off():
        trainer = Slotted()
        trainer.slot = nn.Linear(2, 2)
        trainer.slot.trainer = trainer
        weight = weakref.ref(trainer.slot.weight)
        del trainer
        found = er.holders(weight())
        assert found == ["<cycle Linear.trainer.slot>.weight"]
        assert weight() is not None


def test_asking_keeps_nothing_alive_and_changes_no_variable():
    with collector_off():
        x, other = torch.ones(4), torch.ones(4)
        alive = weakref.ref(x), weakref.ref(other.untyped_storage())
        er.holders(other)
        found = er.holders(x)
        del x, other
        assert [one() for one in alive] == [None, None]
    assert found == ["x"]
    assert "found" in locals()


def test_a_debugger_can_ask_and_the_program_goes_on():
    def debugger(frame, event, arg):
        if event == "line" and frame.f_lineno == program.__code__.co_firstlineno + 2:
            found.extend(er.holders(frame.f_locals["x"]))
        return debugger

    def program():
        x, other = torch.ones(4), 7
        return len(x) + other

    found, before = [], sys.gettrace()
    sys.settrace(lambda frame, *_: debugger if frame.f_code is program.__code__ else None)
    try:
        assert program() == 11
    finally:
        sys.settrace(before)
    assert found[0].endswith(".program>.x")


def test_a_long_graph_and_a_long_chain_give_short_paths():
    leaf = torch.ones(1, requires_grad=True)
    total, chain = leaf, SimpleNamespace(data=leaf)
    for _ in range(5000):
        total, chain = total + 1, SimpleNamespace(earlier=chain)
    assert er.holders(leaf) == [
        "leaf",
        "chain(.earlier 5,000 times).data",
        "total.grad_fn.<AccumulateGrad>.variable",
    ]


def test_odd_objects_survive_the_scans_and_none_of_their_code_runs():
    ran = []

    def trap(*args, **kwargs):
        ran.append(sys._getframe(1).f_code)
        raise RuntimeError("user code ran")

    names = "getattr", "getattribute", "repr", "str", "eq", "len", "iter", "bool", "getitem", "dir"
    traps = {f"__{name}__": trap for name in names}
    meta = type("Meta", (type,), {})
    hostile = meta("Hostile", (), traps | {"__class__": property(trap), "__hash__": lambda _: 1})
    mapping = meta("Mapping", (dict,), traps | {"items": trap, "__dict__": property(trap)})
    sequence = meta("Sequence", (list,), traps)
    subclass = type(torch.Tensor)("Subclass", (torch.Tensor,), {"grad": property(trap)})

    x = torch.ones(4)
    thing = hostile()
    object.__setattr__(thing, "inner", x)
    odd = [thing, mapping({thing: x}), sequence([x]), torch.ones(3).as_subclass(subclass)]
    subclass.__torch_function__ = classmethod(trap)
    subclass.__getattribute__ = trap
    leaf = torch.ones(4, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: [saved], trap):
        odd.append(leaf * x)
    odd += [weakref.proxy(Slotted.method), weakref.proxy(torch.ones(1)), torch.UntypedStorage(64)]
    odd += [torch.eye(3).to_sparse(), torch.ones(9, device="meta"), torch.ones(3).to_mkldnn()]
    odd += [TwoTensor(torch.ones(2), torch.ones(2)), torch.empty(0), nn.LazyLinear(2)]
    odd.append(torch.ones(1024))
    with FakeTensorMode():
        odd.append(torch.ones(1 << 30))
    with torch.inference_mode():
        odd.append(torch.ones(4)[1:])
    torch.vmap(lambda row: odd.append(row) or row)(torch.ones(2, 2))
    torch.func.grad(lambda row: odd.append(row * 2) or row.sum())(torch.ones(2))
    parts = (leaf * 1).unbind()
    with torch.no_grad():
        parts[0].add_(1)

    checker = er.MemoryChecker()
    for name in ("eq", "hash", "getattribute", "repr", "instancecheck", "subclasscheck"):
        setattr(meta, f"__{name}__", trap)
    try:
        allocated = checker.checkpoint().allocated
        found = er.holders(x)
        text = str(er.release())
    finally:
        for name in ("eq", "hash", "getattribute", "repr", "instancecheck", "subclasscheck"):
            delattr(meta, f"__{name}__")
    assert ran == []
    assert 0 < allocated < 1 << 30
    assert "Still held" in text
    assert {"thing.inner", "odd[1][<Hostile 0>]", "odd[2][0]"} <= set(found)
    assert "odd[4].grad_fn.<MulBackward0>.saved_other[0]" in found


def test_a_scan_in_the_middle_of_a_step_changes_no_gradient():
    def gradients(look):
        torch.manual_seed(0)
        model, fit = Tower(), er.budget(extra="2MB")
        with fit:
            hidden = model() * torch.ones(16)
            stale = hidden[:8]
            hidden.mul_(2)
            loss = checkpoint(torch.sin, hidden, use_reentrant=False).sum()
            numbers = torch._C._autograd._get_sequence_nr()
            look()
            assert torch._C._autograd._get_sequence_nr() == numbers
            (loss + stale.sum()).backward()
        assert fit.report.evictions > 0
        return bits([parameter.grad for parameter in model.parameters()])

    assert gradients(lambda: (er.snapshot(), er.release())) == gradients(lambda: None)


def test_frozen_objects_are_still_found():
    box = [torch.ones(1 << 20)]
    before = er.snapshot("cpu").allocated
    gc.freeze()
    try:
        after, found = er.snapshot("cpu").allocated, er.holders(box[0])
    finally:
        gc.unfreeze()
    assert found == ["box[0]"]
    assert 4 << 20 <= after <= before


def test_object_arrays_and_tensor_hooks():
    x, boxes, leaf = torch.ones(4), np.empty(2, object), torch.ones(1, requires_grad=True)
    boxes[1] = x
    handle = leaf.register_hook(functools.partial(torch.mul, x))
    assert set(er.holders(x)) == {
        "x",
        "boxes.flat[1]",
        f"leaf._backward_hooks[{handle.id}].args[0]",
    }


def test_scans_after_asyncio_leave_the_collector_whole(python):
    """On Python 3.12.0 to 3.12.4, this would never end."""
    python(
        """
        import asyncio, gc
        import elbowroom as er
        from elbowroom.core.objects import untracked

        async def main():
            await asyncio.gather(*[asyncio.sleep(0.001) for _ in range(4)])

        for _ in range(3):
            asyncio.run(main())
            assert "main" in str(er.holders(main))
            untracked(bytes), gc.collect()
        """
    )
