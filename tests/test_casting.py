"""Applying a precision to models and to real Diffusers pipelines. They run on the CPU."""

import copy
import pickle
import weakref

import numpy as np
import pytest
import torch
from support import assert_identical, collector_off
from torch import bfloat16, float16, float32, nn

import elbowroom as er

pytestmark = pytest.mark.filterwarnings("ignore::elbowroom.PrecisionWarning")

A100 = er.DeviceInfo("cuda", "NVIDIA A100", None, (8, 0))
T4 = er.DeviceInfo("cuda", "Tesla T4", None, (7, 5))
MAC = er.DeviceInfo("mps", "Apple M2", None, (14, 0))
CPU = er.DeviceInfo("cpu", "a CPU", None)


def dtypes(model):
    return {weight.dtype for weight in model.parameters()}


def channels_last(weight):
    return weight.is_contiguous(memory_format=torch.channels_last) and not weight.is_contiguous()


def test_channels_last_touches_only_the_kernels_of_2d_convolutions():
    model = nn.Sequential(
        *(nn.Conv2d(2, 4, 3), nn.ConvTranspose2d(2, 4, 3), nn.Conv1d(2, 4, 3), nn.Conv3d(2, 4, 3))
    )
    model.table = nn.Parameter(torch.randn(1, 2, 3, 4))
    before = copy.deepcopy(model.state_dict())
    assert er.precision(A100).apply(model) is model
    turned = [name for name, weight in model.named_parameters() if not weight.is_contiguous()]
    assert turned == ["0.weight", "1.weight"]
    assert channels_last(model[0].weight)
    assert_identical(model.state_dict(), before)
    er.precision(MAC).apply(model)
    assert all(weight.is_contiguous() for weight in model.parameters())


def test_ties_gradients_and_the_optimizer_follow():
    model = nn.Sequential(nn.Conv2d(2, 2, 3), nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2))
    model[1].weight = model[0].weight
    optimizer, x = torch.optim.SGD(model.parameters(), 1.0), torch.randn(2, 2, 8, 8)
    model(x).sin().sum().backward()
    er.precision(A100).apply(model, "vae")
    weight = model[0].weight
    assert weight is model[1].weight is optimizer.param_groups[0]["params"][0]
    assert weight.dtype is weight.grad.dtype is model[2].running_mean.dtype is bfloat16
    assert channels_last(weight.grad)
    assert model[2].num_batches_tracked.dtype is torch.int64
    before = weight.detach().clone()
    model(x).sin().sum().backward()
    optimizer.step()
    assert not weight.equal(before)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("when", ["before", "loaded", "gradient", "compiled"])
@pytest.mark.parametrize(("name", "options"), [("Adam", {}), ("SGD", {"momentum": 0.9})])
def test_a_fused_optimizer_trains_alike_with_state_in_the_old_layout(name, options, when):
    def trained(device):
        torch.manual_seed(0)
        model = nn.Conv2d(4, 4, 2)
        optimizer = getattr(torch.optim, name)(model.parameters(), 0.1, fused=True, **options)
        step = optimizer.step
        if when == "compiled":
            step = torch.compile(step, backend="eager")
        for n, slope in enumerate(torch.randn(4, 4, 4, 2, 2)):
            if n == 1:
                saved = copy.deepcopy(optimizer.state_dict())
                er.precision(device).apply(model)
            if n == 2 and when == "loaded":
                optimizer.load_state_dict(saved)
            optimizer.zero_grad()
            (model.weight * slope).sum().backward()
            if when == "gradient":  # as a view of one of DDP's buckets is
                model.weight.grad = slope
            step()
        assert channels_last(model.weight) == (device is A100)
        return model.weight.contiguous()

    assert_identical(trained(A100), trained(CPU))


def test_weights_that_share_memory_go_on_sharing_it():
    model = nn.Sequential(*[nn.Conv2d(2, 2, 3, bias=False) for _ in range(4)])
    flat = torch.ones(40)
    model[0].weight.data = flat[:36].view(2, 2, 3, 3)
    model[1].weight.data = model[2].weight.data
    model[3].weight.data = torch.ones(4, 2, 3, 3)[:2]  # nobody has the rest
    er.precision(A100).apply(model)
    flat.zero_()
    model[2].weight.data.zero_()
    assert [bool(layer.weight.any()) for layer in model] == [False, False, False, True]
    assert channels_last(model[3].weight)
    model.half()
    model[1].weight.data = model[2].weight.data
    with pytest.raises(er.Error, match=r"1\.weight shares its memory"):
        er.precision(T4).apply(model)
    assert dtypes(model) == {float16}


def test_of_buffers_only_a_mask_may_overflow():
    model = nn.BatchNorm1d(2)
    model.register_buffer("mask", torch.full((2, 2), -1e9).triu(1))
    assert er.precision(T4).apply(model, "unet").mask.isinf().any()
    model.float().running_var.fill_(1e6)
    with pytest.raises(er.Error, match="running_var has values beyond 65504"):
        er.precision(T4).apply(model, "unet")


def test_training_widens_only_the_weights_that_it_must():
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2)).half()
    er.precision(T4).apply(model)
    assert [dtypes(layer) for layer in model] == [{float16}, {float32}]
    assert dtypes(er.precision(CPU).apply(model)) == {float32}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_model_that_is_scripted_made_for_inference_or_on_meta():
    with torch.inference_mode():
        frozen = nn.Linear(2, 2)
    scripted = [torch.jit.script(nn.Linear(2, 2))] if hasattr(torch.jit, "script") else []  # < 2.16
    for model in (*scripted, frozen, nn.Linear(2, 2, device="meta")):
        assert dtypes(er.precision(T4).apply(model, "unet")) == {float16}


def test_hooks_are_added_once_survive_copies_and_make_no_cycle():
    model, x = nn.Linear(2, 2), torch.ones(2)
    for _ in range(2):
        er.precision(T4).apply(model, "unet")
    assert len(model._forward_pre_hooks) == 1
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert other(x).dtype is float16
        assert other.double()(x).dtype is torch.float64
    with collector_off():
        gone = weakref.ref(model)
        del model
        assert gone() is None


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (torch.tensor([1.0, -7e4]), "1.weight has values beyond 65504"),
        (torch.ones(2).to(torch.float8_e4m3fn), "1.weight is quantized"),
    ],
)
def test_a_refusal_changes_nothing(last, cause):
    model = nn.Sequential(nn.Conv2d(2, 2, 3), nn.Identity())
    model[1].weight = nn.Parameter(last)
    with pytest.raises(er.Error, match=cause):
        er.precision(T4).apply(model, "unet")
    assert dtypes(model[0]) == {float32}
    assert model[0].weight.is_contiguous()
    assert not model._forward_pre_hooks


def test_what_is_no_model_is_named():
    with pytest.raises(TypeError, match="Module or a Diffusers pipeline, not dict"):
        er.precision(T4).apply({"weight": torch.ones(2)})
    with pytest.raises(ValueError, match="The roles are"):
        er.precision(T4).apply(nn.Linear(2, 2), "clip")


def test_layers_that_transformers_keeps_in_float32_stay_so():
    from transformers import T5Config, T5EncoderModel

    config = T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model = T5EncoderModel(config)
    model.register_buffer("inv_freq", torch.rand(4))
    er.precision(T4).apply(model, "text_encoder")
    wide = [name for name, tensor in model.state_dict().items() if tensor.dtype is float32]
    assert wide == ["inv_freq", "encoder.block.0.layer.1.DenseReluDense.wo.weight"]
    assert model(torch.tensor([[1, 2]])).last_hidden_state.isfinite().all()


def build(name, xl=False):
    """A tiny pipeline with random weights, which are the same every time."""
    import diffusers
    import transformers

    torch.manual_seed(0)
    words = ["<|startoftext|>", "<|endoftext|>", "a</w>", "b</w>"]
    tokenizer = transformers.CLIPTokenizer(dict(zip(words, range(4), strict=True)), [])
    tokenizer.model_max_length = 4
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "projection_dim"), 8)
    text = transformers.CLIPTextConfig(
        **sizes, num_hidden_layers=2, num_attention_heads=2, bos_token_id=0, eos_token_id=1
    )
    extras = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 2,
        "projection_class_embeddings_input_dim": 20,
    }
    shape = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 2}
    parts = {
        "unet": diffusers.UNet2DConditionModel(
            sample_size=8,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            cross_attention_dim=16 if xl else 8,
            attention_head_dim=2,
            **shape | (extras if xl else {}),
        ),
        "vae": diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2,
            up_block_types=["UpDecoderBlock2D"] * 2,
            **shape,
        ),
        "text_encoder": transformers.CLIPTextModel(text),
        "tokenizer": tokenizer,
        "scheduler": diffusers.DDIMScheduler(steps_offset=1, clip_sample=False, beta_end=0.002),
    }
    if xl:
        second = transformers.CLIPTextModelWithProjection(text)
        parts |= {"text_encoder_2": second, "tokenizer_2": tokenizer}
    else:
        parts |= dict.fromkeys(("safety_checker", "feature_extractor", "requires_safety_checker"))
    pipeline = getattr(diffusers, name)(**parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def draw(pipeline, **inputs):
    if "image" not in inputs:
        inputs["latents"] = torch.linspace(-2, 2, 256).view(1, 4, 8, 8).to(pipeline.unet.dtype)
    options = {"num_inference_steps": 2, "guidance_scale": 2.0, "output_type": "np"}
    (image,) = pipeline("a b", **options, **inputs).images
    assert image.shape == (16, 16, 3)
    assert image.std() > 0.01  # neither NaN nor black
    return image


@pytest.mark.parametrize(
    ("device", "force", "vae"), [(A100, False, bfloat16), (T4, False, float32), (T4, True, float16)]
)
def test_a_pipeline_draws_the_same_picture(device, force, vae):
    pipeline = build("StableDiffusionPipeline")
    plain = draw(pipeline)
    assert er.precision(device, force).apply(pipeline) is pipeline
    assert dtypes(pipeline.unet) == dtypes(pipeline.text_encoder) == {float16}
    assert channels_last(pipeline.unet.conv_in.weight)
    assert channels_last(pipeline.vae.decoder.conv_in.weight)
    assert np.abs(draw(pipeline) - plain).mean() < 0.01
    assert dtypes(pipeline.vae) == {vae}


def test_on_a_cpu_the_picture_is_identical():
    pipeline = build("StableDiffusionPipeline")
    plain = draw(pipeline)
    assert np.array_equal(draw(er.precision(CPU).apply(pipeline)), plain)
    with pytest.raises(er.Error, match="get their roles by name"):
        er.precision(T4).apply(pipeline, "unet")


@pytest.mark.parametrize("device", [A100, T4], ids=str)
@pytest.mark.parametrize("task", ["Img2Img", "Inpaint"])
def test_latents_that_the_vae_encoded_reach_the_unet(device, task):
    chosen = er.precision(device)
    pipeline = chosen.apply(build(f"StableDiffusion{task}Pipeline"))
    mask = {"mask_image": torch.eye(16)[None, None]} if task == "Inpaint" else {}
    draw(pipeline, image=torch.rand(1, 3, 16, 16), strength=0.6, **mask)
    assert dtypes(pipeline.vae) == {chosen.dtype("vae")}


@pytest.mark.parametrize("device", [A100, MAC], ids=str)
def test_sdxl_never_decodes_in_float16(device, monkeypatch):
    pipeline = er.precision(device).apply(build("StableDiffusionXLPipeline", xl=True))
    assert dtypes(pipeline.text_encoder_2) == {float16}
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: device is MAC)
    seen = []
    pipeline.vae.decoder.register_forward_hook(lambda _, args, image: seen.append(image.dtype))
    draw(pipeline)
    assert seen == [bfloat16]


@pytest.mark.filterwarnings("ignore:`upcast_vae`")
@pytest.mark.parametrize("device", [A100, T4], ids=str)
def test_nor_after_its_image_to_image_pipeline_has_narrowed_the_vae(device):
    chosen = er.precision(device)
    pipeline = chosen.apply(build("StableDiffusionXLImg2ImgPipeline", xl=True))
    draw(pipeline, image=torch.rand(1, 3, 16, 16), strength=0.6)
    assert pipeline.vae.decode(torch.ones(1, 4, 8, 8)).sample.dtype is chosen.dtype("vae")
    draw(pipeline, image=torch.rand(1, 3, 16, 16), strength=0.6)


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs an accelerator")
def test_a_pipeline_on_this_machines_accelerator():
    pipeline = build("StableDiffusionPipeline")
    plain = draw(pipeline)
    er.precision().apply(pipeline).to(torch.accelerator.current_accelerator())
    assert np.abs(draw(pipeline) - plain).mean() < 0.01
