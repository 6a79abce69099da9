"""The precision chosen for each kind of device, from records."""

import logging
import pickle

import pytest
import torch
from torch import bfloat16, float16, float32

import elbowroom as er

LAST, PLAIN = torch.channels_last, torch.contiguous_format
ROLES = ["unet", "text_encoder", "vae", "training"]
NATIVE = [float16, float16, bfloat16, bfloat16]
SCALED = [float16, float16, float32, float16]


def device(kind, name="a device", capability=None, *features):
    return er.DeviceInfo(kind, name, 16 << 30, capability, features=features)


A100 = device("cuda", "NVIDIA A100-SXM4-80GB", (8, 0))
T4 = device("cuda", "Tesla T4", (7, 5))
CPU = device("cpu")


def check(info, dtypes, layout, **options):
    chosen = er.precision(info, **options)
    assert [chosen.dtype(role) for role in ROLES] == dtypes
    assert chosen.memory_format is layout
    assert chosen.needs_scaler is (dtypes[3] is float16)
    assert er.supports_bfloat16(info) is (dtypes[3] is bfloat16)
    assert er.maybe_bfloat16(info) is (bfloat16 if dtypes[3] is bfloat16 else float32)
    assert len(chosen.reasons) == 5
    return " ".join(chosen.reasons)


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0)])
def test_nvidia_from_8_0(capability):
    assert "{}.{} has bfloat16".format(*capability) in check(
        device("cuda", "NVIDIA", capability), NATIVE, LAST
    )


@pytest.mark.parametrize("info", [T4, device("cuda", "Tesla V100-SXM2-16GB", (7, 0))], ids=str)
def test_t4_and_v100(info):
    assert "GradScaler" in check(info, SCALED, LAST)


@pytest.mark.parametrize("capability", [(6, 1), (5, 2), None])
def test_nvidia_before_7_0(capability):
    check(device("cuda", "NVIDIA GeForce", capability), SCALED, PLAIN)


@pytest.mark.parametrize(
    "name",
    [
        *(f"NVIDIA GeForce GTX {model}" for model in (1630, 1650, "1650 Ti", "1660 SUPER")),
        *(f"NVIDIA T{model}" for model in ("400 4GB", 500, "550 Laptop GPU", 600, 1000, 1200)),
        *("Quadro T2000 with Max-Q Design", "GeForce MX450", "NVIDIA GeForce MX550", "gtx1660ti"),
    ],
)
def test_cards_that_give_nan_in_float16(name):
    assert "NaN" in check(device("cuda", name, (7, 5)), [float32] * 4, PLAIN)


@pytest.mark.parametrize("name", ["T4", "NVIDIA T4G", "Tesla T40", "Quadro RTX 4000", "RTX2000"])
def test_names_that_only_look_like_those(name):
    check(device("cuda", name, (7, 5)), SCALED, LAST)


def test_a_later_card_may_reuse_such_a_name():
    check(device("cuda", "NVIDIA Jetson T2000", (11, 0)), NATIVE, LAST)


def test_an_unknown_card_gets_what_is_safe_on_all():
    assert "unknown" in check(er.DeviceInfo("cuda", "unknown", None), [float32] * 4, PLAIN)


@pytest.mark.parametrize("name", "908 90a 942 950 1100 1151 1201".split())
def test_rocm_with_bfloat16(name):
    assert f"gfx{name}" in check(device("rocm", "AMD", None, f"gfx{name}"), NATIVE, PLAIN)


@pytest.mark.parametrize("name", "803 900 906 90c 1010 1030".split())
def test_rocm_without(name):
    assert f"gfx{name}" in check(device("rocm", "AMD", None, f"gfx{name}"), SCALED, PLAIN)


def test_a_rocm_record_without_its_architecture():
    check(device("rocm", "AMD Radeon RX 7900 XTX", (11, 0)), NATIVE, PLAIN)
    check(device("rocm", "AMD Radeon RX 6800", (10, 3)), SCALED, PLAIN)
    check(device("rocm", "AMD Instinct MI250X", (9, 0)), NATIVE, PLAIN)
    assert "unknown" in check(device("rocm", "AMD Instinct MI50", (9, 0)), SCALED, PLAIN)


def test_mps_has_bfloat16_from_macos_14():
    assert "macOS 14.0" in check(device("mps", "Apple M2", (14, 0)), NATIVE, PLAIN)
    assert "macOS 13.6" in check(device("mps", "Apple M2", (13, 6)), SCALED, PLAIN)


def test_xpu_counts_only_native_bfloat16():
    check(device("xpu", "Intel Arc A770", None, "bfloat16"), NATIVE, LAST)
    check(device("xpu", "Intel Iris Xe"), SCALED, LAST)


def test_xla():
    check(device("xla", "TPU v5 lite"), NATIVE, PLAIN)


@pytest.mark.parametrize(
    ("feature", "training"), [("amx_bf16", bfloat16), ("avx512_bf16", bfloat16), ("avx2", float32)]
)
def test_a_cpu_runs_the_models_in_float32_and_warns(feature, training):
    with pytest.warns(er.PrecisionWarning, match="slow") as caught:
        check(device("cpu", "Xeon", None, feature), [float32, float32, float32, training], PLAIN)
    assert [one.filename for one in caught] == [__file__]


def test_force_half_vae():
    with pytest.warns(er.PrecisionWarning, match="can overflow and give black images"):
        check(T4, [float16] * 4, LAST, force_half_vae=True)
    with pytest.warns(er.PrecisionWarning, match="bfloat16 is there"):
        check(A100, [float16, float16, float16, bfloat16], LAST, force_half_vae=True)
    with pytest.raises(ValueError, match="CPU") as caught:
        er.precision("cpu", force_half_vae=True)
    assert isinstance(caught.value, er.Error)


@pytest.mark.parametrize("role", ["clip", "VAE", "memory_format", None, []])
def test_an_unknown_role_lists_the_roles(role):
    with pytest.raises(ValueError, match="'unet', 'text_encoder', 'vae', 'training'") as caught:
        er.precision(A100).dtype(role)
    assert isinstance(caught.value, er.Error)


@pytest.mark.parametrize("fallback", [float16, None])
def test_the_fallback_is_returned_as_given(fallback):
    assert er.maybe_bfloat16(T4, fallback) is fallback
    assert er.maybe_bfloat16(A100, fallback=fallback) is bfloat16


def test_the_choice_is_logged_and_changes_no_setting(caplog):
    def settings():
        matmul, dtype = torch.get_float32_matmul_precision(), torch.get_autocast_dtype("cuda")
        return torch.get_default_dtype(), torch.is_autocast_enabled("cuda"), matmul, dtype

    before = settings()
    with caplog.at_level(logging.INFO, "elbowroom"):
        chosen = er.precision(T4)
    assert settings() == before
    assert caplog.messages == [str(chosen)]
    assert all(one.reason in caplog.text for one in chosen.choices.values())
    assert {chosen} == {er.precision(T4), pickle.loads(pickle.dumps(chosen))}


@pytest.mark.filterwarnings("ignore::elbowroom.PrecisionWarning")
def test_autocast_computes_in_the_training_dtype_and_ends():
    layer, x = torch.nn.Linear(2, 2), torch.ones(2)
    with er.precision(device("cpu", "Xeon", None, "amx_bf16")).autocast():
        assert layer(x).dtype is bfloat16
        with er.precision(CPU).autocast():
            assert layer(x).dtype is float32
    assert layer(x).dtype is float32


@pytest.mark.parametrize("kind", ["cuda", "rocm", "mps", "xpu", "xla"])
def test_autocast_is_for_the_right_backend(kind, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    backend, dtype = kind.replace("rocm", "cuda"), bfloat16 if kind == "xla" else float16
    with er.precision(device(kind)).autocast():
        assert torch.is_autocast_enabled(backend)
        assert torch.get_autocast_dtype(backend) is dtype
        assert not torch.is_autocast_enabled("cpu")
    assert not torch.is_autocast_enabled(backend)


def test_a_record_is_frozen_and_prints_as_one_line():
    info = er.DeviceInfo("cuda", "Tesla\nT4 ", "15GB", [7, 5], 40, "mig")
    assert str(info) == "Tesla T4 (cuda, 15.0 GiB, capability 7.5, 40 processors, mig)"
    assert {info} == {er.DeviceInfo("cuda", "Tesla T4", 15 << 30, (7, 5), 40, frozenset({"mig"}))}
    with pytest.raises(AttributeError):
        info.kind = "cpu"
    with pytest.raises(er.Error, match="cpu, cuda, rocm, mps, xpu, xla"):
        er.DeviceInfo("gpu", "T4", None)
    with pytest.raises(er.Error, match=r"such as \(8, 6\), not 7\.5"):
        er.DeviceInfo("cuda", "T4", None, 7.5)


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs an accelerator")
def test_a_step_on_this_machines_accelerator():
    chosen, where = er.precision(), torch.accelerator.current_accelerator()
    model = chosen.apply(torch.nn.Conv2d(8, 8, 3).to(where))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler(where.type, init_scale=8.0, enabled=chosen.needs_scaler)
    with chosen.autocast():
        output = model(torch.randn(2, 8, 16, 16, device=where))
    scaler.scale(output.float().square().mean()).backward()
    scaler.step(optimizer)
    assert output.dtype is chosen.dtype("training")
    assert model.weight.grad.isfinite().all()
