"""The loss over a large vocabulary runs a few rows at a time, when the budget needs it."""

import re
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import transformers
from support import assert_identical, backward_outside, device_type, observe, train, two_backwards
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import elbowroom as er
from elbowroom.integrations.transformers import apply_budget

pytestmark = pytest.mark.on_device

BATCH, LENGTH, WIDTH, WORDS = 2, 256, 8, 2003
EXACT_SHARES = {torch.float32: 0.75, torch.bfloat16: 0.55}
INEXACT_SHARE = 0.15


def mean_loss(logits, labels, **options):
    return cross_entropy(logits.float().flatten(0, 1), labels.flatten(), **options)


class Head(nn.Module):
    def __init__(self, loss=mean_loss, dtype=torch.float32, bias=False, tied=False, frozen=False):
        super().__init__()
        self.embedding, self.body = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head, self.loss = nn.Linear(WIDTH, WORDS, bias).requires_grad_(not frozen), loss
        if tied:
            self.head.weight = self.embedding.weight
        self.register_buffer("ids", torch.randint(WORDS, (BATCH, LENGTH)))
        self.to(dtype)

    def logits(self):
        return self.head(self.body(self.embedding(self.ids)).tanh())

    def forward(self):
        return self.loss(self.logits(), self.ids.roll(1).masked_fill(self.ids % 7 == 0, -100))


def run(build, share, step=train, **settings):
    """Plain's state, ours after each of three steps in `share` of its peak, and the report."""
    plain_peak, plain = observe(build, step, nullcontext())
    fit, states = er.budget(extra=int(plain_peak * share), device=device_type(), **settings), []
    for _ in range(3):
        peak, ours = observe(build, step, fit)
        assert peak <= plain_peak * share
        states.append(ours)
    return plain, states, fit.report


def check_exact(build, share=0.75, step=train, **settings):
    plain, states, report = run(build, share, step, **settings)
    assert_identical(states, [plain] * 3)
    assert report.row_ops > 0
    assert report.reordered == ()


def check_inexact(build, share=INEXACT_SHARE, step=train, error=1e-5):
    plain, states, report = run(build, share, step, exact=False)
    ours = states[0]
    assert_identical(states, [ours] * 3)
    for part in ("returned", "gradients"):
        for mine, theirs in zip(ours[part], plain[part], strict=True):
            if theirs is not None:
                assert (mine.double() - theirs).norm() <= error * theirs.double().norm()
    assert report.reordered
    return report


def weights():
    return torch.linspace(0.5, 2, WORDS).mul(4).round()


def picked(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])


def by_sequence(logits, labels):
    """As TRL takes them, for half precision."""
    return torch.stack([picked(*pair) for pair in zip(logits, labels, strict=True)])


def by_logsumexp(logits, labels):
    """And for float32."""
    sums = torch.stack([rows.logsumexp(-1) for rows in logits])
    return logits.gather(-1, labels.clamp(min=0)[..., None]) - sums[..., None]


LOSSES = {
    "mean": mean_loss,
    "sum": lambda z, y: mean_loss(z, y, reduction="sum") / 400,
    "none": lambda z, y: mean_loss(z, y, reduction="none").square().mean(),
    "weights": lambda z, y: mean_loss(z, y, weight=weights()),
    "ignore_index": lambda z, y: mean_loss(z, y.clamp(min=0), ignore_index=0),
    "shifted": lambda z, y: mean_loss(z[..., :-1, :].contiguous(), y[:, 1:]),
    "scaled": lambda z, y: mean_loss(z / 0.7, y),
    "gather": lambda z, y: -picked(z.float()[:, :-1] / 0.7, y[:, 1:]).mean(),
}
SUMS = {
    "label smoothing": partial(mean_loss, label_smoothing=0.1),
    "smoothing and weights": lambda z, y: mean_loss(z, y, label_smoothing=0.1, weight=weights()),
}
"""A card has no exact sum by rows."""


@pytest.mark.parametrize("dtype", EXACT_SHARES, ids=str)
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_loss_is_exact_below_the_floor(loss, dtype):
    check_exact(partial(Head, loss, dtype), EXACT_SHARES[dtype])


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", EXACT_SHARES, ids=str)
@pytest.mark.parametrize("loss", SUMS.values(), ids=SUMS)
def test_so_is_label_smoothing(loss, dtype):
    check_exact(partial(Head, loss, dtype), EXACT_SHARES[dtype])


@pytest.mark.parametrize("loss", (LOSSES | SUMS).values(), ids=LOSSES | SUMS)
def test_without_exactness_the_logits_are_never_whole(loss):
    check_inexact(partial(Head, loss))


@pytest.mark.parametrize("logs", [by_sequence, by_logsumexp])
def test_log_probabilities_that_are_taken_a_sequence_at_a_time(logs):
    check_inexact(partial(Head, lambda z, y: -logs(z, y).mean()), 0.2)


@pytest.mark.cpu_only
def test_a_larger_budget_never_fails_for_having_made_a_gradient_whole():
    build = partial(Head, lambda z, y: -by_logsumexp(z, y).mean())
    for share in range(65, 100, 5):
        plain, states, _ = run(build, share / 100)
        assert_identical(states, [plain] * 3)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("dtype", "width", "least"),
    [(torch.float32, 96, 5), (torch.float32, 144, 6.5), (torch.bfloat16, 64, 4)],
)
def test_a_larger_budget_leaves_room_for_the_gradient_of_a_wide_head(dtype, width, least):
    head, x = nn.Linear(width, WORDS, dtype=dtype), torch.randn(128, width, dtype=dtype)

    def gradient():
        return torch.autograd.grad(cross_entropy(head(x).float(), torch.arange(128)), head.weight)

    plain = gradient()
    for bytes_a_logit in torch.arange(least, 11, 0.5).tolist():
        with er.budget(extra=int(bytes_a_logit * 128 * WORDS), exact=False) as fit:
            ours = gradient()
        torch.testing.assert_close(ours, plain)
        assert fit.report.row_ops > 0


@pytest.mark.parametrize("option", ["bias", "tied", "frozen"])
def test_kinds_of_head(option):
    check_exact(partial(Head, **{option: True}))
    check_inexact(partial(Head, **{option: True}))


def test_an_adapter_is_not_taken_for_a_head():
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base, self.down, self.up = (
                nn.Linear(512, 512),
                nn.Linear(512, 4),
                nn.Linear(4, 512),
            )

        def forward(self):
            h = torch.ones(256, 512)
            for _ in range(12):
                h = (self.base(h) + self.up(self.down(h)) * 2).tanh()
            return h.sum()

    plain, states, report = run(Adapted, 0.7, exact=False)
    assert_identical(states, [plain] * 3)
    assert (report.evictions > 0, report.row_ops) == (True, 0)


@pytest.mark.cpu_only
def test_a_profiler_that_records_shapes_sees_an_ordinary_step(capfd):
    model, fit = Head(), er.budget(extra=2 * BATCH * LENGTH * WORDS, exact=False)
    with torch.profiler.profile(record_shapes=True):
        train(model, fit)
    assert fit.report.reordered
    assert "RecordFunction" not in capfd.readouterr().err


def test_a_temperature_applied_in_place():
    check_inexact(partial(Head, lambda z, y: mean_loss(z.div_(0.7), y)))


def test_half_precision_is_summed_in_float32():
    """So its error is that of rounding the result once, however many blocks there are."""
    check_inexact(partial(Head, dtype=torch.bfloat16, bias=True), error=2**-8)


def test_the_report_lists_each_sum_in_another_order():
    report = check_inexact(partial(Head, bias=True))
    assert sorted(report.reordered) == [
        "addmm of float32[2003] and float32[512, 8] and float32[8, 2003]",
        "mm of float32[2003, 512] and float32[512, 8]",
        "mm of float32[512, 2003] and float32[2003, 8]",
        "sum of float32[512, 2003]",
    ]
    assert f"summed in another order: {report.reordered[0]}" in str(report)


@pytest.mark.parametrize(("share", "exact"), [(0.75, True), (INEXACT_SHARE, False)])
def test_the_picture_shows_what_the_plain_step_takes(share, exact, tmp_path):
    report = run(Head, share, exact=exact, detail=True)[2]
    plain = observe(Head, train, nullcontext())[0]
    assert report.picture.plain_bytes == pytest.approx(plain, rel=0.05)
    report.save(tmp_path / "step.html")
    assert ("Summed in another order" in (tmp_path / "step.html").read_text()) != exact


def test_nothing_is_put_off_while_the_plain_step_fits():
    for exact in (True, False):
        plain, states, report = run(Head, 1.01 if device_type() == "cpu" else 2.0, exact=exact)
        assert_identical(states, [plain] * 3)
        assert (report.row_ops, report.recomputed_ops) == (0, 0)


def test_a_budget_that_is_enough_to_be_exact_is():
    check_exact(Head, 0.95, exact=False)


def test_verify_tells_of_rows():
    model, logits = Head(bias=True), 4 * BATCH * LENGTH * WORDS
    for extra, said in ((9 * logits // 4, "identical.* by rows"), (logits // 2, "another order")):
        fit = er.budget(extra=extra, device=device_type(), exact=extra > logits)
        assert re.search(said, str(er.verify(lambda: model().backward(), model, fit)))


def test_every_open_budget_has_to_allow_it():
    with pytest.raises(er.BudgetExceeded), er.budget(extra="1GB", device=device_type()):
        run(Head, INEXACT_SHARE, exact=False)


def test_a_refusal_says_if_inexact_would_have_helped():
    with pytest.raises(er.BudgetExceeded, match=r"Try: er.budget\(.*exact=False\)"):
        run(Head, 0.5)
    for share, exact in ((0.001, True), (0.02, False)):
        with pytest.raises(er.BudgetExceeded) as caught:
            run(Head, share, exact=exact)
        assert "of logits" not in str(caught.value)


def test_the_logits_of_many_losses_are_evicted():
    def step(model, scope):
        with scope:
            sum(model() for _ in range(6)).backward()

    check_exact(Head, 0.35, step)


def with_a_penalty(model, scope):
    with scope:
        (gradient,) = torch.autograd.grad(model(), model.body.weight, create_graph=True)
        gradient.square().sum().backward()


def checkpointed(model, scope):
    with scope:
        checkpoint(model, use_reentrant=False).backward()


def evaluation(model, scope):
    with scope, torch.inference_mode():
        return model()


@pytest.mark.parametrize("step", [two_backwards, with_a_penalty, checkpointed, evaluation])
def test_other_steps(step):
    check_exact(Head, 0.75, step)


def test_backward_after_the_block():
    plain = observe(Head, backward_outside, nullcontext())[1]
    fit = er.budget(extra=6 * BATCH * LENGTH * WORDS, device=device_type())
    assert_identical(observe(Head, backward_outside, fit)[1], plain)
    assert fit.report.row_ops > 0


def scaled_steps(model, scope):
    """The first overflows, and is skipped."""
    scaler = torch.amp.GradScaler(device_type(), init_scale=2.0**26, backoff_factor=2.0**-12)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with scope:
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast(device_type(), torch.float16):
                loss = model()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            assert scaler.get_scale() == 2**14
    return loss.detach()


def test_a_gradient_scaler_skips_the_same_steps():
    check_exact(partial(Head, bias=True), EXACT_SHARES[torch.bfloat16], scaled_steps)
    check_inexact(partial(Head, bias=True), step=scaled_steps, error=2**-9)


def language_model(family, dtype=torch.float32):
    sizes = {"vocab_size": WORDS, "hidden_size": WIDTH, "num_hidden_layers": 1}
    if family != "GPT2":
        sizes |= {"intermediate_size": 16, "num_key_value_heads": 1, "head_dim": WIDTH}
    config = getattr(transformers, f"{family}Config")(num_attention_heads=1, **sizes)
    config.use_cache = False
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def causal_step(model, scope, autocast=False):
    ids = torch.randint(3, WORDS, (4 * BATCH, LENGTH // 4))
    with scope:
        with torch.autocast(device_type(), torch.bfloat16, enabled=autocast):
            loss = model(ids, labels=ids, num_items_in_batch=torch.tensor(700)).loss
        loss.backward()
    return loss.detach()


@pytest.mark.parametrize("family", ["Llama", "Gemma2", "Qwen3", "GPT2"])
def test_the_heads_of_transformers(family):
    build = partial(language_model, family)
    for dtype, share in EXACT_SHARES.items():
        check_exact(partial(build, dtype), share, causal_step)
    check_inexact(build, step=causal_step)
    autocast = partial(causal_step, autocast=True)
    check_exact(build, EXACT_SHARES[torch.bfloat16], autocast)
    check_inexact(build, step=autocast, error=2**-7)


@pytest.mark.cpu_only
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(("exact", "bytes_a_logit"), [(True, 9), (False, 2)])
def test_under_the_trainer(tmp_path, exact, bytes_a_logit, bf16):
    def trained(**budget):
        transformers.set_seed(0)
        data = [{"input_ids": x, "labels": x} for x in torch.randint(3, WORDS, (8, LENGTH))]
        options = {"per_device_train_batch_size": BATCH, "gradient_accumulation_steps": 2}
        options |= {"optim": "sgd", "learning_rate": 1, "use_cpu": True, "bf16": bf16}
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, save_strategy="no", report_to="none", **options
        )
        trainer = transformers.Trainer(language_model("Llama"), arguments, train_dataset=data)
        fit = budget and apply_budget(trainer, **budget)
        trainer.train()
        return trainer.model.state_dict(), fit

    weights, fit = trained(extra=bytes_a_logit * BATCH * LENGTH * WORDS, exact=exact)
    error = 0 if exact else 1e-3 if bf16 else 1e-6
    torch.testing.assert_close(weights, trained()[0], rtol=0, atol=error)
    assert fit.report.row_ops > 0
    assert bool(fit.report.reordered) != exact


LARGE_LOGITS = 2048 * 12007
"""So many that the resident size shows them."""
TRAINING = """
    import torch
    from torch import nn

    def status(field):
        return int(open("/proc/self/status").read().split(field + ":")[1].split()[0]) << 10

    def train(rows=2048):
        torch.set_num_threads(1)
        torch.manual_seed(0)
        head, x, labels = nn.Linear(8, 12007), torch.randn(rows, 8), torch.randint(12007, (rows,))
        for _ in range(2):
            nn.functional.cross_entropy(head(x), labels).backward()
        return head.weight.grad
"""


@pytest.mark.cpu_only
def test_a_limit_on_the_resident_size(python):
    source = f"""{TRAINING}
    import elbowroom as er

    with er.budget():  # loads all that a step needs
        train(rows=2)
    start, gradients = status("VmRSS"), []
    for exact, bytes_a_logit in ((False, 3), (True, 10)):  # the high-water mark only rises
        limit = start + bytes_a_logit * {LARGE_LOGITS}
        with er.budget(limit, exact=exact) as fit:
            gradients.append(train())
        assert status("VmHWM") <= limit
        assert fit.report.row_ops > 0
        assert bool(fit.report.reordered) != exact
    plain = train()
    assert status("VmHWM") > limit
    assert (gradients[0] - plain).norm() <= 1e-5 * plain.norm()
    assert torch.equal(gradients[1], plain)
    """
    python(source)


@pytest.mark.cpu_only
@pytest.mark.long
def test_the_command_fits_with_inexact_what_it_refuses_without(python, tmp_path):
    source = f"""{TRAINING}
    torch.save(train(), "gradient.pt")
    print(status("VmHWM"))
    """
    limit = int(python(source).stdout) - 7 * LARGE_LOGITS
    plain = torch.load(tmp_path / "gradient.pt")
    command = "-m", "elbowroom", "run", f"--budget={limit}"
    assert "--inexact ...  # saves" in python(source, command=command, code=1).stderr
    done = python(source, command=(*command, "--inexact"))
    assert int(done.stdout) <= limit
    assert re.search(r"operators ran a few rows at a time\n  summed in another order", done.stderr)
    assert (torch.load(tmp_path / "gradient.pt") - plain).norm() <= 1e-5 * plain.norm()


def test_exact_is_a_yes_or_a_no():
    with pytest.raises(TypeError, match="exact is True or False, not 'no'"):
        er.budget(exact="no")
