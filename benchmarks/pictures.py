"""The manual's screenshots of `phsic explore` on real data. It needs playwright and chromium."""

import contextlib
import io
import shutil
import subprocess
import sys

from PIL import Image
from playwright.sync_api import sync_playwright

from benchmarks.common import DATA, ROOT, SCRATCH, run_parts
from benchmarks.dialogue import cached_encoder
from phsic_torch import Reranker, StreamingPMI, read_conversations, save


@contextlib.contextmanager
def screenshot(name, device, *arguments):
    """The page that the command writes, which is photographed when the block ends."""
    path = SCRATCH / f"{name}.html"
    command = "-m", "phsic_torch", "explore", *arguments, "-o", path, "--device", device
    subprocess.run([sys.executable, *command], check=True)
    print(f"{path.stat().st_size / 1e6:.1f} MB")
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(offline=True, viewport={"width": 1020, "height": 1000})
        page.goto(path.as_uri())
        page.add_style_tag(content="details { display: none }")  # the menu
        page.wait_for_selector("svg.marks text")
        yield page
        page.wait_for_timeout(1000)
        picture = Image.open(io.BytesIO(page.locator(".chart-wrapper").screenshot()))
    few_colours = picture.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
    few_colours.save(ROOT / "docs" / "img" / f"explore-{name}.png", optimize=True)


def counts(device):
    counted = StreamingPMI(lowercase=True, measure="log-dice", device=device)
    counted.update_files(DATA / "streams/state-of-the-union.txt.gz", 5, two_sided=True)
    save(counted, SCRATCH / "addresses.phsic")
    with screenshot("counts", device, SCRATCH / "addresses.phsic") as page:
        page.get_by_role("searchbox").fill("war")


def cut(device):
    crawl = DATA / "parallel/paracrawl.en-de.tsv.gz"
    with screenshot("filter", device, crawl, "--translations") as page:
        page.mouse.move(400, 770)


def associations(device):
    with screenshot("associations", device, DATA / "tables/credit.csv.gz"):
        pass


def pairs(device):
    train, test = (DATA / f"conversations/sgd.{part}.jsonl.gz" for part in ("train", "test"))
    model = Reranker(cached_encoder(), device).fit(read_conversations(train))
    save(model, SCRATCH / "sgd.phsic")
    with screenshot("pairs", device, test, "--model", SCRATCH / "sgd.phsic") as page:
        page.mouse.move(400, 580)


if __name__ == "__main__":
    run_parts(counts, cut, associations, pairs)
