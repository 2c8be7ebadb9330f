"""Faults of the network between the ranks of test hosts, made with nft. ssh is spared."""

from __future__ import annotations

import re

from support import Hosts

FLIP_A_BIT = "@th,1600,8 set @th,1600,8 ^ 4"
RESET = "reject with tcp reset"
# From this packet on, its connection is dropped both ways without a word.
DROP_CONNECTION = (
    "add @dropped { tcp sport . tcp dport } add @dropped { tcp dport . tcp sport } drop"
)


class Firewall:
    """The rules of one host, for the packets that come in."""

    def __init__(self, hosts: Hosts, name: str) -> None:
        self.hosts, self.name = hosts, name

    def apply(self, *rules: tuple[str, str]) -> None:
        """Replaces the rules. Each is a condition, and what to do with the packets that meet it."""
        lines = "\n".join(f"meta l4proto tcp {match} counter {action}" for match, action in rules)
        self._nft(f"""
            flush ruleset
            table inet faults {{
                set dropped {{ type inet_service . inet_service; flags dynamic; }}
                chain in {{
                    type filter hook input priority 0;
                    iif lo accept; tcp sport 22 accept; tcp dport 22 accept
                    tcp sport . tcp dport @dropped drop
                    {lines}
                }}
                chain out {{
                    type filter hook output priority 0;
                    tcp sport . tcp dport @dropped drop
                }}
            }}""")

    def clear(self) -> None:
        self._nft("flush ruleset")

    def hits(self) -> list[int]:
        """How many packets each rule has met."""
        listing = self.hosts.shell("nft list ruleset", on=self.name)
        return [int(count) for count in re.findall(r"counter packets (\d+)", listing)]

    def connections(self) -> list[str]:
        """A condition for each connection that a rank has now."""
        listing = self.hosts.shell("ss -Htn state established", on=self.name)
        ports = [[end.split(":")[-1] for end in line.split()[2:4]] for line in listing.splitlines()]
        return [
            f"tcp dport {own} tcp sport {other}" for own, other in ports if "22" not in (own, other)
        ]

    def _nft(self, script: str) -> None:
        self.hosts.shell(f"nft -f - <<'END'\n{script}\nEND", on=self.name)


def large_packet(number: int, every: int = 1 << 30) -> str:
    """A condition for one packet of data, or one in `every`. Handshakes and notices are shorter."""
    return f"meta length > 400 numgen inc mod {every} == {number}"
