"""This module finds this machine's addresses, without sending anything to another machine."""

import ipaddress
import socket

import psutil

from asyncrl.errors import ConfigError


def address_of(interface: str) -> str:
    """Return the first IPv4 address of a network interface."""
    addresses = _addresses()
    if interface not in addresses:
        raise ConfigError(
            f"cluster.interface: {socket.gethostname()} has no {interface} with an IPv4 address. "
            f"It has {', '.join(addresses)}."
        )
    return addresses[interface][0]


def interface_of(ip: str) -> str:
    """Return the name of the network interface that has this address."""
    for interface, addresses in _addresses().items():
        if ip in addresses or (is_loopback(ip) and interface == "lo"):
            return interface
    raise ConfigError(f"{socket.gethostname()} has no interface with {ip}. Set cluster.interface.")


def reachable_address(interface: str | None) -> str:
    """Return an address at which other nodes can reach this one."""
    host = socket.gethostname()
    try:
        ip = address_of(interface) if interface else socket.gethostbyname(host)
    except OSError:
        raise ConfigError(f"The name {host} has no address. Set cluster.interface.") from None
    refuse_loopback(host, ip)
    return ip


def refuse_loopback(host: str, ip: str) -> None:
    """Raise ConfigError if a host of a run that spans nodes would listen on loopback."""
    if is_loopback(ip):
        raise ConfigError(
            f"The run spans nodes, and {host} would listen on {ip}, which no other node can "
            "reach. Set cluster.interface to the network that joins them."
        )


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def _addresses() -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for interface, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family == socket.AF_INET:
                found.setdefault(interface, []).append(entry.address)
    return found
