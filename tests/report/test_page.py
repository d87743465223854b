"""Pages, opened in a real headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

import shardwise
from shardwise import InputError, Settings
from tests.tiny import write_config

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
needs_browser = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")
QUIET = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)&amp;"


def opened(page):
    """The page after its scripts ran, without them, and what it wrote to the console.

    Its content security policy forbids every request, so an attempt at one shows in the console too.
    """
    flags = [
        "--headless",
        "--disable-gpu",
        *QUIET.split(),
        f"--user-data-dir={page}.profile",
        "--enable-logging=stderr",
    ]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    done = subprocess.run([CHROMIUM, *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, check=True)
    console = [line for line in done.stderr.splitlines() if ":CONSOLE" in line]
    return re.sub(r"<script>.*?</script>", "", done.stdout, flags=re.DOTALL), console


def drawn(page):
    """The titles of the page's charts, each of which must have marks in it."""
    dom, console = opened(page)
    assert console == []
    figures = re.findall(r"<figure>.*?<h3>(.*?)</h3>(.*?)</figure>", dom, flags=re.DOTALL)
    assert [title for title, body in figures if not re.search(r'class="(point|js-fill|js-line|hm)"', body)] == []
    return [html.unescape(title) for title, _ in figures], dom


def figures_of(page):
    return json.loads(re.search(r"const figures = (.*);", page.read_text())[1])


@needs_browser
def test_a_pipeline_plan_draws_every_chart_and_names_stay_text(cli, tmp_path):
    folder, page = write_config(tmp_path / HOSTILE, num_hidden_layers=8), tmp_path / "plan.html"
    result = cli("plan", folder, "--task", "train", "--on", "4xa100", "--pp", 2, "--global-batch", 8, "--html", page)
    titles, dom = drawn(page)
    assert titles == [
        "Memory through one step",
        "The peak on each device",
        "Which blocks sit where",
        "What else fits",
        "Every layout that was tried",
        "The pipeline's schedule",
        "Where the time goes",
    ]
    assert html.unescape(re.search(r"<body>\s*<h1[^>]*>(.*?)</h1>", dom)[1]) == result.out.splitlines()[0]
    assert "<img" not in dom
    command = html.unescape(re.search(r'<pre class="command">(.*?)</pre>', dom)[1])
    assert command.startswith(f"shardwise plan '{folder}' --task train")


@needs_browser
def test_a_request_would_be_noticed(cli, tmp_path):
    page = tmp_path / "page.html"
    cli("estimate", "tiny-llama", "--on", "t4", "--html", page)
    page.write_text(page.read_text().replace("<footer>", '<img src="missing.png"><footer>'))
    dom, console = opened(page)
    assert len(console) == 1
    assert "missing.png" in console[0]
    assert re.findall(r"<h1[^>]*>(\w+) fits", dom) == ["Generation", "Training"]


@needs_browser
@pytest.mark.parametrize(
    ("command", "title"),
    [
        ("plan llama-3.1-70b --task generate --on 2x4090,cpu:64GiB,disk", "Which blocks sit where"),
        ("measure tiny-llama --task train --on cpu --seq 16 --batch 1", "Peak memory, predicted beside measured"),
        ("bench tp --on 2xcpu --hid-dim 16 --seq-len 4 --num-steps 2", "Time of each mode"),
    ],
)
def test_other_results_draw(cli, tmp_path, command, title):
    assert cli(*command.split(), "--html", tmp_path / "page.html").status == 0
    assert title in drawn(tmp_path / "page.html")[0]


def test_the_charts_agree_with_estimates_made_one_by_one(tmp_path):
    settings = Settings(task="train", lora=16, seq=1024, recompute="full")
    answer = shardwise.estimate("llama-3.1-8b", settings, on="4090")
    shardwise.write_html(tmp_path / "page.html", answer)
    areas, _, (cells,), _ = (figure["data"] for figure in figures_of(tmp_path / "page.html"))
    top = max(map(sum, zip(*(area["y"] for area in areas), strict=True)))
    assert top == pytest.approx(answer.peak_bytes / 2**30, abs=0.005)
    for row, column in ((0, 0), (2, 4), (3, 5), (6, 6)):
        asked = settings.replace(batch=cells["y"][row], seq=cells["x"][column])
        assert shardwise.estimate("llama-3.1-8b", asked, on="4090").fits != cells["z"][row][column]
    assert {0, 1} == {cell for row in cells["z"] for cell in row}


def test_a_job_that_fits_only_with_edits_says_so_and_shows_them(cli, tmp_path):
    job, page = tmp_path / "job.yml", tmp_path / "page.html"
    job.write_text(
        "base_model: meta-llama/Llama-3.1-8B\nadapter: lora\nlora_r: 16\nlora_target_linear: true\n"
        "sequence_len: 2048\nmicro_batch_size: 8\ngradient_accumulation_steps: 1\nbf16: true\n"
    )
    edits = cli("plan", job, "--on", "a100:40GiB", "--html", page, "--json").json["fixes"][0]["edits"]
    body = page.read_text().partition("<figure>")[0]
    assert re.search(r"<h1[^>]*>Fits.* with the edits below</h1>", body)
    assert "<dt>Unedited</dt><dd>Does not fit" in body
    assert f"micro_batch_size: {edits['micro_batch_size']}" in body


def test_a_page_is_refused_for_another_model_or_an_unwritable_path(cli, tmp_path):
    answer = shardwise.estimate("tiny-llama", Settings(task="train"), on="t4")
    with pytest.raises(InputError, match="not for gpt2"):
        shardwise.write_html(tmp_path / "page.html", answer, model="gpt2")
    refused = cli("estimate", "tiny-llama", "--on", "t4", "--html", tmp_path)
    assert (refused.status, refused.out) == (2, "")


def test_a_notebook_shows_the_answer_with_names_as_text(tmp_path):
    shown = shardwise.estimate(write_config(tmp_path / "<b>"), Settings(task="train"), on="t4")._repr_mimebundle_()
    assert shown["text/plain"].startswith("Fits: ")
    assert "&lt;b&gt;" in shown["text/html"]
    assert "<b>" not in shown["text/html"]
    assert Settings()._repr_mimebundle_() == {}


@needs_browser
def test_a_plan_for_llama_cpp_draws_the_placement_and_the_speeds(cli, tmp_path):
    folder, page = write_config(tmp_path / HOSTILE), tmp_path / "plan.html"
    assert cli("plan", folder, "--stack", "llama.cpp", "--on", "4090,3060", "--html", page).status == 0
    titles, dom = drawn(page)

    assert titles == ["Where the model lies", "Decoding speed against context", "Prompt speed against context"]
    assert "llama-server -m" in dom and "Q4_K_M" in dom and "<img" not in dom


@needs_browser
def test_a_plan_for_vllm_draws_throughput_against_speed(cli, tmp_path):
    folder, page = write_config(tmp_path / HOSTILE), tmp_path / "plan.html"
    assert cli("plan", folder, "--task", "serve", "--on", "2xh100", "--html", page).status == 0
    titles, dom = drawn(page)

    assert titles == ["Throughput against speed for each user", "Where the model lies"]
    assert "vllm serve" in dom and "2 replicas of 1 GPU" in dom and "<img" not in dom
