"""MLflow's pages in Chromium, from the link that `raytrain ui` prints."""

import os
import re
import signal

import psutil
import pytest
from browser import chromium
from harness import free_port, raytrain, start_installed
from record_kit import in_mlflow, mine

MARKUP = "<b>a</b> ![i](i.png) **b** _c_ `d` www.a.invalid @me :+1: &lt; <!-- to here -->"
FAILING = f"""
def fail(*_):
    raise ValueError({MARKUP!r})

if "FAIL" in __import__("os").environ:
    Mine.measure = fail
"""


def has_curves(page, tab, *names):
    """A metric with one point, as the system's in so short a run, is drawn as a bar."""
    page.click(tab, "[role=tab]")
    page.shows(*names)
    page.has(".js-plotly-plot .trace")


def has_model(page, summary):
    """From a run's overview, and back."""
    page.click("model")
    page.shows("Ready", "mlflow models serve", "mine-sample", repr(summary["metrics"]["test/loss"]))
    page.driver.back()


@pytest.mark.ray
def test_the_link_leads_to_a_run_and_a_search_with_all_that_they_have(store, tmp_path):
    line = mine(more=FAILING)
    run = raytrain(f"{line} --name run --json", tracked=True).json
    raytrain(f"{line} --name broken", status=1, tracked=True, FAIL=1)
    tune = f"{line.replace('submit', 'tune')} optim.lr=grid:1e-2,1e-9 --scheduler asha --parallel 1"
    search = raytrain(f"{tune} --name sweep --json", tracked=True).json
    data = f"mine-sample ({in_mlflow(store).data.tags['data.fingerprint']})"
    pruned = in_mlflow(store, "sweep-002")
    assert (pruned.info.status, pruned.data.tags["raytrain.status"]) == ("FINISHED", "pruned")

    ui = start_installed(f"ui --port {(port := free_port())}")
    try:
        link = ui.wait_for(lambda: re.search(r"Open (\S+)", ui.text("out")))[1]
        assert link.startswith(f"http://127.0.0.1:{port}/#/experiments/1/runs")
        with chromium(tmp_path) as page:
            page.driver.get(link)
            page.click("run")
            page.shows("About this run", data, "Finished after 12 steps", "raytrain rerun run")
            assert not re.search("Evaluation runs|Ask a question|<!--", page.text())
            has_model(page, run)
            has_curves(page, "System metrics", "cpu_utilization_percentage")
            has_curves(page, "Model metrics", "run (train/loss)")

            page.driver.get(link)
            page.click("broken")
            page.shows("Failed after", f"ValueError: {MARKUP} The scores are")

            page.driver.get(link)
            page.click("sweep")
            page.shows(data, "2 trials (1 pruned)", "The best is sweep-001")
            has_model(page, search)
            has_curves(page, "Model metrics", "sweep (search/best)")
            page.click("Overview", "[role=tab]")
            page.click("sweep-002")
            page.shows(data, "Pruned by ASHA", "Finished")
            assert not re.search("Killed|Failed", page.text())
            has_curves(page, "System metrics", "system_memory_usage_megabytes")

            below = psutil.Process().children(recursive=True)
            ours = {each.pid for each in below}
            peers = {e.raddr.ip for e in psutil.net_connections("tcp") if e.pid in ours and e.raddr}
            assert peers and peers <= {"127.0.0.1", "::1"}
    finally:
        os.kill(ui.pid, signal.SIGINT)
        ui.wait()
