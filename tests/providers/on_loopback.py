"""Runs an agent with every connection going to one port on loopback: on_loopback.py PORT AGENT."""

import os
import runpy
import socket
import sys

port, agent = int(sys.argv[1]), sys.argv[2]
relay = ("127.0.0.1", port)
hosts = os.environ["RELAYED_HOSTS"].split()


def look_up(host, *_, **__):
    if (host.decode() if isinstance(host, bytes) else host) not in hosts:
        print(f"The agent looked up {host}.", flush=True)
        raise socket.gaierror(socket.EAI_NONAME, "Not a relayed host")
    return [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", relay)]


def connect(self, address, connect=socket.socket.connect):
    if address[0] != relay[0]:
        print(f"The agent dialled {address}.", flush=True)
        raise ConnectionRefusedError
    return connect(self, relay)  # anyio keeps its own port


socket.getaddrinfo, socket.socket.connect = look_up, connect
sys.path.insert(0, os.path.dirname(agent))
runpy.run_path(agent, run_name="__main__")
