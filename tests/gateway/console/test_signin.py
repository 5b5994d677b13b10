"""Getting in: advice, links that fail, and a proxy's path."""

from playwright.sync_api import expect

from kandev_trio.cli.render import text
from kandev_trio.protocol.events import Usage
from tests.gateway.console.driver import Tunnel

PATH = b"/proxy/4200"


class Proxy(Tunnel):
    """Shows the daemon under a path, as JupyterHub does. Nothing else leads to it."""

    def rewrite(self, data):
        method, _, target = data.partition(b" ")
        if method not in (b"GET", b"POST"):
            return data
        inside = target.removeprefix(PATH) if target.startswith(PATH) else b"/outside" + target
        return method + b" " + inside


def test_behind_a_proxys_path_a_link_outlives_a_network_failure_and_a_refusal_is_told(console):
    console.serve()
    console.session("work", "/say hello")
    base = console.tunnel(Proxy).url + PATH.decode()
    page = console.new_page()
    page.goto(f"{base}/")
    expect(page.get_by_role("status")).to_contain_text(f"--home {console.world.home} open")

    link = console.act("console.open", same_user=True)["url"].replace(console.daemon.url, base)
    page.route("**/credential", lambda route: route.abort())
    page.goto(link)
    expect(page.get_by_role("heading")).to_have_text("Connection lost")
    page.reload()
    expect(page.get_by_role("heading")).to_have_text("Connection lost")
    page.unroute("**/credential")
    page.get_by_role("link", name="work").click()
    expect(page.locator(".message")).to_have_text("hello")
    assert page.url.startswith(f"{base}/#/sessions/")

    page.goto(link)
    expect(page.locator(".notice")).to_contain_text("That link has been used")

    amounts = [0, 0.125, 0.375, 2.675, 1.005, 0.00125, 0.0078125, 1234.5]
    rounded = """async (amounts) => {
        const { cost } = await import("./console/js/format.js");
        return amounts.map((amount) => cost({ cost: amount, currency: "USD" }));
    }"""
    in_ls = [text.cost(Usage(cost=each, currency="USD")) for each in amounts]
    assert page.evaluate(rounded, amounts) == in_ls
