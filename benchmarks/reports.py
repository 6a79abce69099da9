"""How true, how dear and how large the picture of a step is. Run: python reports.py [IMAGE.png]"""

import shutil
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import workloads
from playwright.sync_api import sync_playwright
from torch import nn

import elbowroom as er
from elbowroom.torch.tools.meter import allocator_peak


def accuracy(name, path):
    work = workloads.build(name)

    def step():
        work.loss().backward()
        work.model.zero_grad()

    def seconds(fit):
        start = time.process_time()
        fit(step)()
        return time.process_time() - start

    step()
    plain = allocator_peak(step)
    fit, quick = (er.budget(extra=plain // 2, detail=detail) for detail in (True, False))
    ours, theirs = zip(*[(seconds(fit), seconds(quick)) for _ in range(9)], strict=True)
    peak, start = allocator_peak(fit(step)), time.process_time()
    fit.report.save(path)
    saving, picture = time.process_time() - start, fit.report.picture
    least = picture.frontier[0].budget_bytes
    print(
        f"{name}: peak {fit.report.peak_bytes / peak:.3f}, top {picture.highest.total / peak:.3f}, "
        f"plain {picture.plain_bytes / plain:.3f}, least {least / plain:.0%} of plain and filled "
        f"to {allocator_peak(er.budget(extra=least)(step)) / least:.3f}, "
        f"detail {min(ours) / min(theirs):.2f}x, saved in {saving:.1f} s"
    )


def size(folder, layers=16_700):
    model = nn.Sequential(*(m for _ in range(layers) for m in (nn.Linear(8, 8), nn.Tanh())))
    x = torch.randn(512, 8)
    with er.budget(extra=layers * x.nbytes // 2, detail=True) as fit:
        model(x).sum().backward()
    operators = sum(phase.operators for phase in fit.report.picture.phases)
    for path in (folder / "long.html", folder / "long.json"):
        fit.report.save(path)
        print(f"{operators:,} operators, {path.suffix}: {er.format_size(path.stat().st_size)}")


def screenshot(path, image):
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium-headless-shell"))
        page = browser.new_page(viewport={"width": 1040, "height": 1290})
        page.goto(path.as_uri())
        page.screenshot(path=image)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with TemporaryDirectory() as name:
        folder = Path(name)
        for workload in (*workloads.TRANSFORMERS, "resnet", "unet"):
            accuracy(workload, folder / f"{workload}.html")
        for image in sys.argv[1:]:
            screenshot(folder / "gpt2.html", image)
        size(folder)
