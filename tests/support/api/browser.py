"""Headless Chromium, through ChromeDriver's WebDriver protocol."""

import base64
import contextlib
import os
import shutil
import subprocess

import httpx

from support import eventually, free_port

CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
if os.geteuid() == 0:
    FLAGS.append("--no-sandbox")  # It does not start as root otherwise.
ENTER = "\ue007"


class Browser:
    def __init__(self, http):
        self._http = http

    def post(self, command, **body):
        reply = self._http.post(command, json=body)
        assert reply.is_success, reply.text
        return reply.json()["value"]

    def open(self, url, width=1280, height=800, scheme="light"):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.devtools("Emulation.setDeviceMetricsOverride", **size)
        self.devtools("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.post("url", url=url)

    def devtools(self, command, **params):
        return self.post("goog/cdp/execute", cmd=command, params=params)

    def evaluate(self, expression):
        return self.post("execute/sync", script=f"return {expression}", args=[])

    def texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll({selector!r})].map(node => node.textContent)")

    def type(self, selector, text):
        self.post(f"element/{self._find(selector)}/value", text=text + ENTER)

    def click(self, selector):
        self.post(f"element/{self._find(selector)}/click")

    def complaints(self):
        """What the console has gained since the last call."""
        return [entry["message"] for entry in self.post("se/log", type="browser")]

    def screenshot(self):
        return base64.b64decode(self._http.get("screenshot").json()["value"])

    def _find(self, selector):
        (element,) = self.post("element", using="css selector", value=selector).values()
        return element


@contextlib.contextmanager
def open_browser():
    def listening():
        with contextlib.suppress(httpx.TransportError):
            return http.get("status")

    port = free_port()
    options = {"goog:chromeOptions": {"binary": CHROMIUM, "args": FLAGS}, "goog:loggingPrefs": {"browser": "ALL"}}
    with contextlib.ExitStack() as stack:
        stack.callback(stack.enter_context(subprocess.Popen([DRIVER, f"--port={port}", "--silent"])).terminate)
        http = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False))
        eventually(listening)
        session = Browser(http).post("session", capabilities={"alwaysMatch": options})["sessionId"]
        http.base_url = url = f"http://127.0.0.1:{port}/session/{session}"
        stack.callback(http.delete, url)
        yield Browser(http)
