"""A headless Chromium that can reach only loopback."""

import os
import shutil
from contextlib import contextmanager
from unittest import mock

from harness import free_port, needs, until

FLAGS = (
    *("--headless=new", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *("--no-proxy-server", "--disable-background-networking", "--disable-component-update"),
    *("--disable-sync", "--disable-domain-reliability", "--disable-breakpad", "--no-pings"),
    *("--no-first-run", "--disable-features=MediaRouter,DnsOverHttps", "--lang=en-US"),
)


class Page:
    """Each call waits for what it needs, since MLflow's pages fill in piece by piece."""

    def __init__(self, driver):
        self.driver = driver

    def text(self):
        return self.driver.execute_script("return document.body.innerText")

    def _until(self, condition, what):
        try:
            return until(condition, 90)
        except AssertionError:
            raise AssertionError(
                f"{self.driver.current_url} lacks {what}:\n{self.text()}"
            ) from None

    def shows(self, *texts):
        self._until(lambda: all(map(self.text().__contains__, texts)), texts)

    def has(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self._until(lambda: self.driver.execute_script(script, selector), selector)

    def click(self, text, selector="a"):
        """In one script, because React may replace an element between finding and clicking it."""
        script = """
            const all = [...document.querySelectorAll(arguments[1])];
            const found = all.find(each => each.textContent.trim() === arguments[0]);
            if (found?.href) found.target = "";
            for (const kind of ["mousedown", "mouseup", "click"])
                found?.dispatchEvent(new MouseEvent(kind, {bubbles: true, cancelable: true}));
            return Boolean(found);
        """
        self._until(lambda: self.driver.execute_script(script, text, selector), text)


@contextmanager
def chromium(folder, size=(1500, 1500)):
    """All that the browser writes goes into `folder`."""
    from selenium import webdriver

    binary, program = shutil.which("chromium"), shutil.which("chromedriver")
    needs(binary and program, "chromium and chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    for flag in (*FLAGS, f"--user-data-dir={folder}/profile", "--window-size={},{}".format(*size)):
        options.add_argument(flag)
    # With both paths given, Selenium has no reason to download anything or to report its use.
    offline = {"SE_OFFLINE": "true", "SE_AVOID_STATS": "true", "no_proxy": "*", "NO_PROXY": "*"}
    with mock.patch.dict(os.environ, offline):
        service = webdriver.ChromeService(
            program, free_port(), env={**os.environ, "HOME": str(folder)}
        )
        with webdriver.Chrome(options, service) as driver:
            yield Page(driver)
