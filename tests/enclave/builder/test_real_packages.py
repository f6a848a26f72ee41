"""Large, native and introspective packages, and the other interpreters on this machine."""

import glob
import os
import subprocess
import sys

import pytest

from tests.enclave.builder.support import (
    WITH_REQUIREMENTS,
    build_without_broker,
    certificate_and_key,
    run,
    write_agent,
)

pytestmark = pytest.mark.slow

AGENTS = {
    "introspects.py": """
        import importlib, importlib.metadata, importlib.resources, inspect, os, pkgutil, sys

        name, attribute = sys.argv[1:]
        module, top = importlib.import_module(name), name.partition(".")[0]
        assert type(module.__loader__).__name__ == "PackLoader"
        assert "def __init__" in inspect.getsource(getattr(module, attribute).__init__)
        assert all(file.locate().exists() for file in importlib.metadata.files(top))
        assert importlib.resources.files(name).joinpath("__init__.py").read_text()
        folder = os.path.dirname(module.__file__)
        listed = {each.name for each in pkgutil.iter_modules(module.__path__)}
        on_disk = {file[:-3] for file in os.listdir(folder) if file.endswith(".py")}
        assert listed >= on_disk - {"__init__"} != set()
        print(importlib.metadata.version(top))
    """,
    "computes.py": """
        import langgraph, numpy, pydantic, psycopg, typing
        from langgraph.graph import END, START, StateGraph

        class State(pydantic.BaseModel):
            total: float

        def solve(state):
            return {"total": numpy.linalg.solve([[2.0]], [state.total]).item()}

        graph = StateGraph(State).add_node(solve).add_edge(START, "solve").add_edge("solve", END)
        print(graph.compile().invoke({"total": "84"}), langgraph.__spec__.origin, flush=True)
        numpy.linalg.inv(numpy.zeros((2, 2)))
    """,
    "server.py": """
        from mcp.server.mcpserver import MCPServer

        server = MCPServer("sums")

        @server.tool()
        def add(a: int, b: int) -> int:
            return a + b

        server.run()
    """,
    "client.py": """
        import asyncio, subprocess
        from mcp import ClientSession, StdioServerParameters, stdio_client

        async def main():
            server = StdioServerParameters(command="python", args=["server.py"])
            async with stdio_client(server) as streams, ClientSession(*streams) as session:
                await session.initialize()
                print((await session.call_tool("add", {"a": 40, "b": 2})).content[0].text)

        asyncio.run(main())
        print(subprocess.check_output(["numpy-config", "--version"], env={}, text=True)[0])
    """,
    "fetches.py": """
        import asyncio, http.server, os, ssl, sys, threading, urllib.request
        import aiohttp, httpx, requests, truststore

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain("/srv/server.pem")
        server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"https://127.0.0.1:{server.server_port}/"

        async def with_aiohttp():
            async with aiohttp.ClientSession() as session, session.get(url) as reply:
                return reply.status

        system = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        print(requests.get(url).status_code, httpx.get(url).status_code,
              asyncio.run(with_aiohttp()), urllib.request.urlopen(url, context=system).status)
    """,
    "bare.py": """
        import subprocess
        subprocess.run(["/usr/bin/python3", "fetches.py"], env={}, check=True)
    """,
}
PACKAGES = "aiohttp anthropic httpx langgraph mcp numpy openai psycopg[binary] requests truststore"
INTROSPECTED = [
    ("openai", "OpenAI"),
    ("anthropic", "Anthropic"),
    ("pydantic", "BaseModel"),
    ("numpy.polynomial", "Polynomial"),
    ("langgraph.graph", "StateGraph"),
    ("mcp", "ClientSession"),
]


@pytest.fixture(scope="module")
def own_ca():
    return certificate_and_key()


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, own_ca):
    files = {
        "enclave.toml": WITH_REQUIREMENTS + '[[network]]\nhost = "127.0.0.1"\nca = "ca.pem"\n',
        "requirements.txt": "\n".join(PACKAGES.split()),
        "ca.pem": own_ca[0],
    }
    return build_without_broker(write_agent(tmp_path_factory.mktemp("real") / "a", files | AGENTS))


@pytest.mark.parametrize(("module", "attribute"), INTROSPECTED)
def test_sources_resources_metadata_and_listings(bundle, module, attribute):
    done = run(bundle, "introspects.py", module, attribute)
    assert done.stdout[:1].isdigit(), done.stderr


def test_native_code_namespace_packages_and_tracebacks(bundle):
    assert bundle.warnings == ()
    done = run(bundle, "computes.py")
    assert done.stdout == "{'total': 42.0} None\n", done.stderr
    assert 'raise LinAlgError("Singular matrix")' in done.stderr
    assert "enclave" not in done.stderr


def test_an_mcp_server_over_stdio_and_a_console_script(bundle):
    done = run(bundle, "client.py")
    assert done.stdout == "42\n2\n", done.stderr


@pytest.mark.parametrize("entry", ["fetches.py", "bare.py"])
def test_every_client_trusts_the_manifests_ca(bundle, own_ca, entry):
    done = run(bundle, entry, files={"/srv/server.pem": b"".join(own_ca)})
    assert done.stdout == "200 200 200 200\n", done.stderr


def test_large_packages_compile_to_the_same_bytes_again(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("ENCLAVE_CACHE", str(tmp_path))
    again = build_without_broker(bundle.path.with_suffix(""))
    assert again.measurement == bundle.measurement


def other_interpreters():
    """Those of our own version, for which the tests have wheels."""
    name = f"python3.{sys.version_info.minor}"
    found = [f"/usr/bin/{name}", *glob.glob(os.path.expanduser(f"~/.pyenv/versions/*/bin/{name}"))]
    return [path for path in found if os.path.exists(path)]


@pytest.mark.parametrize("executable", other_interpreters())
def test_another_interpreter(executable, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "_base_executable", executable)
    code = "import cryptography.x509, sqlite3, sys; print(sys.version)"
    agent = f"import subprocess\nsubprocess.run(['python', '-c', {code!r}], env={{}})"
    done = run(build_without_broker(write_agent(tmp_path / "a", {"agent.py": agent})), "agent.py")
    version = subprocess.check_output([executable, "-c", "import sys; print(sys.version)"])
    assert done.stdout == version.decode(), done.stderr
