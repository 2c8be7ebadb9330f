"""The page of `hvdrun ui`, in Chromium."""

import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from job_commands import detach
from support import hvdrun, require, wait_until
from ui_server import Ui, add_large_job, add_released_jobs

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=document.title=1><b>"


class Page:
    def __init__(self, driver, ui):
        self.driver, self.ui = driver, ui

    def open(self, job=None):
        self.driver.get(self.ui.url + (f"&job={job}" if job else ""))

    def each(self, selector, expression="each.textContent"):
        script = f"return [...document.querySelectorAll(arguments[0])].map(each => {expression})"
        return self.driver.execute_script(script, selector)

    def until(self, selector, text=""):
        """Waits for a visible element with that text, and returns all of its text."""

        def found():
            texts = self.each(selector, "each.checkVisibility() ? each.textContent + ' ' : ''")
            return next((each for each in texts if each and text in each), None)

        return wait_until(found, lambda: f"{text!r} in {self.each('body')}", 240, 0.2)

    def click(self, selector):
        # The page may replace an element between two of the driver's commands.
        self.driver.execute_script("document.querySelector(arguments[0]).click()", selector)

    def type(self, selector, text):
        self.driver.find_element("css selector", selector).send_keys(text)

    def errors(self):
        return [entry["message"] for entry in self.driver.get_log("browser")]


@pytest.fixture(scope="module")
def driver():
    path = shutil.which("chromedriver")
    require(path and find_spec("selenium"), "Chromium and Selenium, from scripts/test --all")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    for flag in ("headless=new", "no-sandbox", "no-proxy-server", "window-size=1360,900"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    with webdriver.Chrome(options, webdriver.ChromeService(path)) as running:
        yield running


@pytest.fixture
def page(driver):
    """Fails for any error on the console, which a load that the page's policy forbids is too."""
    with Ui() as ui:
        made = Page(driver, ui)
        yield made
        driver.get("about:blank")
        assert not made.errors()


@pytest.mark.timeout(900)
def test_the_page_says_what_happened_when_and_what_it_cost(page, tmp_path):
    (tmp_path / "slow.2").write_text("0.2")
    script = Path(__file__).with_name("paced_training.py")
    flags = ["--name=tuning", "-np=3", "--restarts=1", "--straggler-time=6"]
    job = detach(*flags, sys.executable, script, "horovod", cwd=tmp_path)
    page.open()
    page.until("#jobs td", "tuning")
    page.click("#jobs a")
    page.until(".banner.straggler", "rank 2 on localhost")
    page.until("#ranks tbody tr:nth-child(3)", "straggler")
    page.until("[data-measure=step_rate] figcaption", "/s")
    (tmp_path / "slow.2").unlink()
    (tmp_path / "stall.1").touch()
    page.until(".banner.stalled pre", "load_batch")
    (tmp_path / "stall.1").unlink()
    (tmp_path / "kill.1").touch()
    page.until("tr.incident", "SIGKILL")
    hvdrun("stop", job).check()
    page.until("h1", "stopped")
    page.driver.refresh()
    page.until("#ranks", "means over the whole job")
    rows = page.each("tr.incident", "[...each.cells].map(cell => cell.textContent)")
    assert {row[1] for row in rows} == {"Failure", "Stall", "Straggler"}
    assert all(row[0].count(":") == 2 and row[5].endswith("s") for row in rows)
    page.click("tr.incident summary")
    page.until("tr.incident pre", "load_batch")
    page.click(".mark.failure")
    page.until("#ranks", "means over the chosen time")
    page.click("tr.incident button")
    page.until("#logs .chip", "From")
    page.until(".output div", "SIGKILL")


def test_an_elastic_jobs_reset_is_on_the_time_line(page, tmp_path):
    script = Path(__file__).with_name("paced_training.py")
    page.open(detach("-np=2", "--min-np=1", sys.executable, script, "elastic", cwd=tmp_path))
    page.until("[data-measure=step_rate] figcaption", "/s")
    (tmp_path / "kill.1").touch()
    page.until("tr.incident", "SIGKILL")
    page.until(".mark.running")
    page.until("#timeline td", "Resized")


def test_a_users_text_stays_text(page, tmp_path):
    (folder := tmp_path / MARKUP).mkdir()
    script = 'seq 300; echo "$0"; echo "$0" >&2; exit 3'
    hvdrun("--name", MARKUP, "-np=1", "sh", "-c", script, MARKUP, cwd=folder).check(3)
    page.open()
    page.until("#jobs a", MARKUP)
    page.click("#jobs a")
    for selector in ("h1", ".command", ".output div"):
        page.until(selector, MARKUP)
    assert not page.each("main img")
    page.click("#logs .note button")
    wait_until(lambda: "[0]<stdout>:1" in page.each(".output div"), "the first line")
    page.type("[name=grep]", ":29[89]$")
    expected = ["[0]<stdout>:298", "[0]<stdout>:299"]
    wait_until(lambda: page.each(".output div") == expected, "the lines that match")
    loaded = page.driver.execute_script("return performance.getEntries().map(each => each.name)")
    urls = [name for name in loaded if "://" in name]
    assert all(url.startswith(f"http://127.0.0.1:{page.ui.port}/") for url in urls)
    assert page.ui.token not in page.driver.current_url
    assert not [url for url in urls if page.ui.token in url.partition("#")[0]]


def test_one_rank_of_1024_can_be_found(page, store):
    add_large_job(store)
    page.open("large")
    page.until("[data-measure=waiting] figcaption", "50%")
    assert len(page.each(".host")) == 128 and len(page.each(".cell")) == 1024
    assert page.each(".hosts", "each.scrollHeight <= each.clientHeight") == [True]
    assert page.each("html", "each.scrollWidth <= each.clientWidth") == [True]
    page.type("#ranks select", "Waiting")
    assert "gpu097" in page.until("#ranks tbody tr:first-child", "Rank 777")
    page.click(".host:nth-child(98) .cell:nth-child(2)")
    page.until("[data-measure=waiting] figcaption", "0% · 50%")

    from selenium.webdriver import ActionChains

    plot = page.driver.find_element("css selector", "[data-measure=waiting] .plot")
    mouse = ActionChains(page.driver).move_to_element_with_offset(plot, 100, 0)
    mouse.perform()
    page.until("[data-measure=waiting] figcaption", "0% (rank 777) to 50%")
    mouse.click_and_hold().move_by_offset(50, 0).move_by_offset(50, 0).release().perform()
    page.until("#ranks tbody tr:first-child", "exited with 00%")


def test_of_4096_hosts_those_that_stand_out_are_shown(page, store):
    add_large_job(store, 32768, slow=24000, failed_rank=16000)
    page.open("large")
    page.until("[data-measure=waiting] figcaption", "50%")
    page.until("#ranks", "256 of 4,096 hosts")
    page.until("#ranks tbody tr:first-child", "Rank 16000")
    page.until(".host:last-child", "gpu2000")
    page.type("#ranks select", "Waiting")
    page.until(".host:last-child", "gpu3000")
    assert len(page.each(".cell")) == 256 * 8


def test_what_a_released_record_lacks_is_unknown(page, store):
    for job in add_released_jobs(store):
        page.open(job)
        page.until("h1", job)
        page.until("#goodput", "Unknown")
        page.until("#charts", "Unknown")
        page.until("#timeline td", "Started")
        assert not [word for word in ("NaN", "undefined", "null") if word in page.each("main")[0]]


def test_the_page_says_why_it_has_nothing_new(page):
    page.driver.get(f"http://127.0.0.1:{page.ui.port}/#token=wrong")
    page.until("#problem", "with its token")
    page.open("nope")
    page.until("#problem", "there is no job 'nope'")
    page.open()
    page.until("#jobs", "There is no job yet")
    page.ui.process.kill()
    page.until("#problem", "out of date")
    page.driver.get("about:blank")
    assert all("Failed to load resource" in error for error in page.errors())
