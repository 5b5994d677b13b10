"""The proxy's parser and its judgement. Nothing here opens a socket."""

from ipaddress import IPv6Address
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kandev_trio.protocol.rules import parse_rule
from kandev_trio.protocol.sandbox import HostRules
from kandev_trio.sandbox.hosts import Reach, blocked, destination_of, is_denied, is_public, reach_of

NAMES = st.from_regex(r"[a-c]{1,2}(\.[a-c]{1,2}){0,2}", fullmatch=True)
PATTERNS = st.lists(NAMES | st.just("*") | NAMES.map("*.{}".format), max_size=4).map(tuple)
PIECES = ["a", "B.c", ".", ":", "80", "99999", "@", "/", "\\", "?", "#", "[", "]", "::1", "%2e"]
NOISE = st.lists(st.sampled_from([*PIECES, " ", "\n", "\0", "\u212a", "*"]), max_size=6).map(
    "".join
)
NOT_PUBLIC = [
    *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16"),
    *("172.16.0.0/12", "192.168.0.0/16", "224.0.0.0/4", "240.0.0.0/4"),
]


@given(NOISE | st.text(), st.sampled_from(["CONNECT", "GET"]))
def test_what_we_accept_means_the_same_host_to_another_parser(noise, method):
    if place := destination_of(method, noise if method == "CONNECT" else f"http://{noise}"):
        theirs = urlsplit(f"http://{noise}")
        assert theirs.hostname.rstrip(".") == place.host or ":" in place.host
        assert (theirs.port or 80) == place.port
        assert theirs.username is None
        assert (place.authority + (place.path or "")).isascii()


@given(NAMES, st.integers(1, 65535), st.sampled_from(["", "."]))
def test_a_plain_request_is_read_whatever_its_case(name, port, dot):
    typed = f"{name.upper()}{dot}:{port}"
    assert destination_of("CONNECT", typed) == (name, port, None)
    assert destination_of("GET", f"HTTP://{typed}?q") == (name, port, "/?q")


@pytest.mark.parametrize(
    "line",
    [
        *("CONNECT a.test", "CONNECT a.test:0", "CONNECT a.test:65536", "CONNECT [:::]:1"),
        *("GET /", "GET https://a.test/", "GET http://a.test@b.test/", "GET http://a..test/"),
        f"CONNECT {'a.' * 130}test:1",
    ],
)
def test_anything_else_is_no_request(line):
    assert destination_of(*line.split()) is None


@given(NAMES, PATTERNS, PATTERNS, st.booleans())
def test_a_name_is_reached_only_as_the_rules_say(name, allow, deny, any_public):
    def fits(patterns):
        return any(it == name or (it[0] == "*" and name.endswith(it[1:])) for it in patterns)

    reach = reach_of(name, HostRules(allow=allow, deny=deny), (), any_public=any_public)
    assert (reach is not Reach.NONE) == ((any_public or fits(allow)) and not fits(deny))
    assert (reach is Reach.ANY) == (name in allow and not fits(deny))


@given(NAMES, PATTERNS)
def test_the_suggested_rule_admits_the_host(name, deny):
    rule = blocked(name, HostRules(deny=deny)).rule
    rules = HostRules(allow=(parse_rule(rule).pattern if rule else name,), deny=deny)
    assert reach_of(name, rules, (), any_public=False) is (Reach.ANY if rule else Reach.NONE)


@pytest.mark.parametrize(
    ("deny", "reach"), [((), Reach.ANY), (("*",), Reach.ANY), (("*.test",), Reach.NONE)]
)
def test_the_provider_is_closed_only_by_name(deny, reach):
    assert reach_of("llm.test", HostRules(deny=deny), ["llm.test"], any_public=False) is reach


@given(st.sampled_from(NOT_PUBLIC).flatmap(lambda network: st.ip_addresses(network=network)))
def test_no_spelling_makes_an_inner_address_public(address):
    six_to_four = IPv6Address(b"\x20\x02" + address.packed + bytes(10))
    for spelt in (address, f"::ffff:{address}", f"64:ff9b::{address}", f"::{address}", six_to_four):
        assert not is_public(str(spelt))


@given(st.sampled_from(["fc00::/7", "fe80::/10", "fec0::/10", "ff00::/8", "::/127"]), st.data())
def test_inner_ipv6_addresses_are_not_public(network, data):
    assert not is_public(str(data.draw(st.ip_addresses(network=network))))


@pytest.mark.parametrize("address", ["93.184.215.14", "2606:2800::1", "64:ff9b::93.184.215.14"])
def test_a_public_address_is(address):
    assert is_public(address)


@given(st.ip_addresses(v=4))
def test_no_spelling_gets_round_the_denial_of_an_address(address):
    for spelt in (f"{address}", f"::ffff:{address}", f"64:ff9b::{address}"):
        assert is_denied(spelt, HostRules(deny=(f"{address}",)))
        assert not is_denied(spelt, HostRules(deny=("*", "a.test", f"{address}.test")))
