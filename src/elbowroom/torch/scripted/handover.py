"""Ending a scripted step: the engine gets the state that it would have built by itself."""

from __future__ import annotations

from torch import UntypedStorage

from elbowroom.planning.logbook import WEIGHTS
from elbowroom.planning.tiers import Parked
from elbowroom.planning.values import Claim, Recipe, Value
from elbowroom.report.reasons import Reason
from elbowroom.torch import private
from elbowroom.torch.cells import Cell
from elbowroom.torch.layouts import bytes_of
from elbowroom.torch.scripted.step import ScriptedStep
from elbowroom.torch.watch import is_parameter


def conclude(step: ScriptedStep) -> None:
    """No handle is left, so nothing will be recomputed. What lives on only has to be counted."""
    step.parcels.stop()
    step.held.clear()
    step.stop_counting()
    for number in step.lifted & step.lent.keys():
        step.lent[number][0].flagged = False
    own = step.script.sizes
    for number, home in enumerate(step.homes):
        if (storage := home()) is not None:
            private.unflag(storage)
            if number in own:
                _give_cell(step, number, storage, Reason.EARLIER)


def hand_over(step: ScriptedStep) -> None:
    arrived = step.parcels.stop()
    step.stop_counting()
    for number in step.lifted:
        if (storage := step.home(number)) is not None:
            private.flag(bytes_of(storage))
    values = [_value(step, number) for number in range(len(step.homes))]
    positions = _make_recipes(step, values)
    packed = [
        _claim_packed(step, values[~number], number)
        for number in step.held
        if number < 0 and values[~number].home() is None
    ]
    parked = [
        _claim_parked(step, values[number], parcel)
        for number, parcel in arrived.items()
        if values[number].home() is None
    ]
    _join_handles(step, values, positions)
    del packed, parked  # debts and slots hold what is still needed
    step.following.resume(step.routine, step.tick, step.loads, values, len(step.handles))
    step.held.clear()
    step.trifles.clear()


def _value(step: ScriptedStep, number: int) -> Value:
    """If a storage has lost its flag, the engine will find that out as it does for any other."""
    if number in step.lent:
        return step.lent[number][1]
    engine, own = step.engine, number in step.script.sizes
    why = Reason.EXPOSED if own else Reason.EXISTING
    storage = step.homes[number]()
    if storage is None or number in step.unguarded or engine.cells.find(storage):
        return Value(step.script.sizes.get(number, 0), why)
    cell = _give_cell(step, number, storage, why)
    cell.flagged, cell.used_in, cell.parameter = True, engine.step, not own
    cell.fingerprint = step.fingerprints.get(number)
    if own:
        engine.cells.recorded[cell.key] = cell
    else:
        engine.cells.recognise(cell, WEIGHTS)
    return cell.value


def _make_recipes(step: ScriptedStep, values: list[Value]) -> list[int]:
    """Returns the engine's clock before each operator, and after the last."""
    engine, positions = step.engine, [step.engine.clock]
    for tick, line in enumerate(step.script.lines[: step.tick]):
        if line.record is not None:
            record = step.record(tick)._replace(trifles=[step.trifles[n] for n in line.trifles])
            inputs = tuple([values[number] for number in line.inputs])
            outputs = [values[number] for number in line.outputs]
            engine.position = engine.clock = engine.clock + 1
            Recipe(record, engine.clock, inputs, outputs, record.need, line.cost, line.overwrites)
            for number in step.script.packings.keys() & line.outputs:
                engine.allow_packing(values[number], step.script.packings[number])
        positions.append(engine.clock)
    return positions


def _join_handles(step: ScriptedStep, values: list[Value], positions: list[int]) -> None:
    engine = step.engine
    successors = dict([pair for line in step.script.lines[: step.tick] for pair in line.written])
    absent = []
    for known, saving in zip(step.handles, step.script.savings, strict=False):
        if (handle := known()) is None:
            continue
        handle.position = engine.position = positions[saving.tick]
        number = saving.value
        while number in successors:
            number = successors[number]
        value = values[number]
        if (cell := engine.cells.home_of(value)) is not None:
            cell.saved = True
            if number in step.script.sizes:
                handle.join(engine.save(value))
            elif cell.can_move and not is_parameter(handle.tensor):
                engine.enlist(handle, cell)
        elif handle.layout is not None:
            handle.join(slot := engine.save(value))
            absent.append(slot.claim)
            engine.scribe.absent(value)
    engine.position = engine.clock
    for claim in absent:
        engine.owe(claim)


def _claim_packed(step: ScriptedStep, value: Value, number: int) -> Claim:
    _give_cell(step, number, step.held[number], Reason.PACKED)
    claim = Claim(value)
    step.engine.owe_unpacking(claim, step.held[number])
    return claim


def _claim_parked(step: ScriptedStep, value: Value, parked: Parked) -> Claim:
    claim = Claim(value)
    claim.parked = parked
    step.engine.adopt(claim)
    return claim


def _give_cell(step: ScriptedStep, number: int, storage: UntypedStorage, why: Reason) -> Cell:
    cells, label = step.engine.cells, step.script.labels.get(number, "a tensor")
    return cells.find(storage) or cells.add(storage, why, label, new=why is not Reason.EXISTING)
