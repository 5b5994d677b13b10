"""Drives the console in Chromium, against a real daemon. These tests are synchronous."""

import json
import os
import shutil
import socket
import socketserver
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import trio
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from tests.harness import PATIENCE_SECONDS

# The headless shell is the same engine without the windows, which cost more than our page does.
BROWSERS = ("chromium-headless-shell", "chromium", "chromium-browser")
CHROMIUM = next(filter(None, map(shutil.which, BROWSERS)), None)
WIDE, NARROW = {"width": 1280, "height": 800}, {"width": 375, "height": 720}
SIDEWAYS = {"width": 844, "height": 340}
# The browser itself logs these when a test stops the daemon or spoils a credential.
REFUSALS = ("net::ERR_", "WebSocket connection to", "status of 401", "status of 400")
UNWANTED_FEATURES = (
    # Each new window would load the address bar's pop-ups, which costs more than our page does.
    "WebUIOmniboxPopup",
    "WebUIOmniboxAimPopup",
    "SpareRendererForSitePerProcess",
    # Our list replaces Playwright's. These are the ones of its own that affect a local page.
    "AvoidCorsURLLoaderRestartOnRedirect",
    "AvoidUnnecessaryBeforeUnloadCheckSync",
    "DestroyProfileOnBrowserClose",
    "HttpsUpgrades",
    "PaintHolding",
)


@contextmanager
def open_browser(home):
    with sync_playwright() as playwright:
        env = {"HOME": str(home), "PATH": os.environ["PATH"]}
        # No name resolves, so neither Chromium nor a page can reach beyond this machine.
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu"]
        flags.append(f"--disable-features={','.join(UNWANTED_FEATURES)}")
        browser = playwright.chromium.launch(executable_path=CHROMIUM, env=env, args=flags)
        yield browser
        browser.close()


def wait(awaitable):
    """Run one of the asynchronous helpers to its end. Playwright is idle meanwhile."""

    async def run():
        return await awaitable

    return trio.run(run)


def update(kind, /, **fields):
    """The scripted agent's step that sends one ACP update."""
    return f"/update {json.dumps({'sessionUpdate': kind, **fields})}"


def say(text):
    return update("agent_message_chunk", content={"type": "text", "text": text})


def output(text):
    return [{"type": "content", "content": {"type": "text", "text": text}}]


def git(folder, *words):
    who = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
    subprocess.run(["git", "-C", folder, *who, *words], check=True, capture_output=True)


def assert_accessible(page):
    """No serious axe-core finding and no sideways scrolling: wide and light, narrow and dark."""
    if not page.evaluate("'axe' in window"):
        page.evaluate(Axe().axe_script)
    for size, scheme in ((NARROW, "dark"), (WIDE, "light")):
        page.set_viewport_size(size)
        page.emulate_media(color_scheme=scheme)
        # Every rule still runs. It only spares axe describing each element that passed.
        findings = page.evaluate(
            "axe.run({ resultTypes: ['violations'] }).then((results) => results.violations)"
        )
        serious = [each for each in findings if each["impact"] in ("serious", "critical")]
        assert [(each["id"], each["nodes"][0]["html"]) for each in serious] == []
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]


class Console:
    def __init__(self, browser, world):
        self.browser, self.world = browser, world
        self.problems = []
        self.expects_refusals = False
        self._to_close = []

    def serve(self, *flags, **script):
        """Start a daemon whose agent `scripted` follows this script."""
        self.agent = self.world.agent(**script)
        self.world.configure('default_agent = "scripted"', scripted=self.agent)
        self.daemon = wait(self.world.serve(*flags))

    def act(self, action, **payload):
        return wait(self.daemon.act(action, **payload))

    def session(self, name, *prompts, **settings):
        self.act("session.create", name=name, **{"cwd": str(self.world.work)} | settings)
        for prompt in prompts:
            self.act("session.prompt", session_id=name, prompt=prompt)

    def finished_session(self, name, *prompts, **settings):
        self.session(name, *prompts, **settings)
        self.act("session.wait", session_id=name)

    def info(self, name):
        return self.act("session.get", session_id=name)

    def make_repository(self):
        git(self.world.work, "init", "-q")
        git(self.world.work, "commit", "--allow-empty", "-m", "Begin")

    def new_page(self, **options):
        """A page of a browser that has never seen the console."""
        # With no GPU, each frame of a spinner costs processor time.
        usual = {"viewport": WIDE, "reduced_motion": "reduce"}
        context = self.browser.new_context(**usual | options)
        context.set_default_timeout(PATIENCE_SECONDS * 1000)
        context.on("console", self._on_message)
        context.on("weberror", lambda event: self.problems.append(event.error.stack))
        context.on("request", self._on_request)
        self._to_close.insert(0, context)
        return context.new_page()

    def open(self, session=None, *, through=None, **options):
        page = self.new_page(**options)
        url = self.act("console.open")["url"]
        page.goto(url.replace(self.daemon.url, through.url) if through else url)
        expect(page.locator(".shell:not(.offline)")).to_be_attached()
        if session:
            page.goto(f"{(through or self.daemon).url}/#/sessions/{session}")
            expect(page.get_by_role("heading", level=1)).to_have_text(session)
        return page

    def tunnel(self, kind=None):
        self.expects_refusals = True
        self._to_close.append((kind or Tunnel)(self.daemon.port))
        return self._to_close[-1]

    def close(self):
        for each in self._to_close:
            each.close()

    def _on_message(self, message):
        refusal = self.expects_refusals and any(each in message.text for each in REFUSALS)
        if message.type == "error" and not refusal:
            self.problems.append(message.text)

    def _on_request(self, request):
        if urlsplit(request.url).hostname != "127.0.0.1":
            self.problems.append(f"asked for {request.url}")


class Tunnel:
    """Stands for `ssh -L`: another port that leads to the daemon, and that a test can cut."""

    delay = 0

    def __init__(self, port):
        self._port = port
        self._lock = threading.Lock()
        self._is_cut = False
        self._drops_answers = False
        self._sockets = []
        self._server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), self._carry)
        self.url = f"http://127.0.0.1:{self._server.server_address[1]}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,)).start()

    def cut(self):
        with self._lock:
            self._is_cut = True
            _hang_up(*self._sockets)

    def drop_answers(self):
        """Requests still reach the daemon, but nothing comes back."""
        self._drops_answers = True

    def mend(self):
        self._is_cut = self._drops_answers = False

    def close(self):
        self.cut()
        self._server.shutdown()
        self._server.server_close()

    def rewrite(self, request):
        return request

    def _carry(self, near, *_):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as far:
            with self._lock:
                if self._is_cut:
                    return
                self._sockets += [near, far]
            answers = (far, near, self.delay, lambda: self._drops_answers)
            back = threading.Thread(target=_copy, args=answers)
            back.start()
            _copy(near, far, self.delay, rewrite=self.rewrite)
            back.join()


class SlowTunnel(Tunnel):
    """Each way takes 150 ms, however much is on its way."""

    delay = 0.15


def _copy(source, target, delay, drops=lambda: False, rewrite=bytes):
    def deliver(data, due):
        time.sleep(max(0, due - time.monotonic()))
        try:
            target.sendall(data)
        except OSError:
            _hang_up(source)

    with suppress(OSError), ThreadPoolExecutor(1) as line:
        while data := source.recv(1 << 16):
            if not drops():
                line.submit(deliver, rewrite(data), time.monotonic() + delay)
    _hang_up(source, target)


def _hang_up(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
