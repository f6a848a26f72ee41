"""Real programs at their real jobs, against a server of the test's own."""

import http.server
import json
import os
import ssl
import subprocess
import threading

import pytest
import pytest_asyncio

import enclave
from tests.agents import probe, write_agent
from tests.enclave.builder.support import write_files
from tests.tools import tool

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

MCP_SERVER = """
const answers = {
  initialize: (asked) => ({
    protocolVersion: asked.protocolVersion,
    capabilities: { tools: {} },
    serverInfo: { name: "fetcher", version: process.version },
  }),
  "tools/list": () => ({ tools: [{ name: "get", inputSchema: { type: "object" } }] }),
  "tools/call": async (asked) => {
    const text = await fetch(asked.arguments.url).then((r) => r.text(), (e) => e.cause.message);
    return { content: [{ type: "text", text }] };
  },
};
require("readline").createInterface({ input: process.stdin }).on("line", async (line) => {
  const { id, method, params } = JSON.parse(line);
  if (id === undefined) return;
  const error = { code: -32601, message: "no such method" };
  const reply = answers[method] ? { result: await answers[method](params) } : { error };
  console.log(JSON.stringify({ jsonrpc: "2.0", id, ...reply }));
});
"""


def git(folder, *words):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    who = ["-c", "user.name=a", "-c", "user.email=a@example.test"]
    return subprocess.check_output(["git", "-C", folder, *who, *words], env=env, text=True).strip()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A repository that has another as a submodule."""
    folder = tmp_path_factory.mktemp("served")
    modules = '[submodule "part"]\npath = part\nurl = ../part\n'
    write_files(folder, {"part/inner.txt": "inner", "main/.gitmodules": modules})
    for name in ("part", "main"):
        git(folder / name, "init", "-qb", "main")
        git(folder / name, "config", "http.receivepack", "true")
        git(folder / name, "add", ".")
        if name == "main":
            link = f"160000,{git(folder / 'part', 'rev-parse', 'HEAD')},part"
            git(folder / name, "update-index", "--add", "--cacheinfo", link)
        git(folder / name, "commit", "-qm", "first")
    return folder


class GitServer(http.server.BaseHTTPRequestHandler):
    """`git http-backend`, as a web server would run it."""

    def do_GET(self):
        path, _, query = self.path.partition("?")
        env = {
            "PATH": os.environ["PATH"],
            "GIT_HTTP_EXPORT_ALL": "1",
            "PATH_INFO": path,
            "GIT_PROJECT_ROOT": self.server.folder,
            "REQUEST_METHOD": self.command,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
        }
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True)
        head, _, body = reply.stdout.partition(b"\r\n\r\n")
        if b"Content-Length" not in head:
            head += b"\r\nContent-Length: %d" % len(body)
        self.wfile.write(b"HTTP/1.0 200 OK\r\n%b\r\n\r\n%b" % (head, body))

    do_POST = do_GET  # noqa: N815


@pytest.fixture(scope="module")
def routes(served):
    """One private authority certifies two hosts, though the manifest trusts it for the first."""
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    subprocess.run(
        f"{new} -subj /CN=Own -keyout ca.key -out ca.pem".split(), cwd=served, check=True
    )
    servers = {}
    for host in ("git.example.test", "other.example.test"):
        leaf = f"{new} -subj /CN={host} -CA ca.pem -CAkey ca.key -keyout key -out cert"
        leaf += f" -addext subjectAltName=DNS:{host} -addext basicConstraints=CA:FALSE"
        subprocess.run(leaf.split(), cwd=served, check=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(served / "cert", served / "key")
        servers[host] = server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), GitServer)
        server.folder, server.socket = str(served), context.wrap_socket(server.socket, True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
    yield [f"{host}:443:127.0.0.1:{each.server_port}" for host, each in servers.items()]
    for server in servers.values():
        server.shutdown()
        server.server_close()


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def run(backend, served, routes, tmp_path_factory):
    tool("git"), tool("node")
    folder = tmp_path_factory.mktemp("programs")
    manifest = write_agent(
        folder / "agent",
        agent={"programs": ["git", "node"]},
        files_in_folder={
            "node_modules/fetcher/server.js": MCP_SERVER,
            "node_modules/fetcher/cli.js": "#!/usr/bin/env node\nrequire('./server.js');\n",
            "requirements.txt": "mcp\n",
        },
        network=[
            {"host": "git.example.test", "ca": str(served / "ca.pem")},
            {"host": "other.example.test"},
        ],
    )
    (folder / "agent/node_modules/fetcher/cli.js").chmod(0o755)
    (folder / "agent/node_modules/.bin").mkdir()
    (folder / "agent/node_modules/.bin/fetcher").symlink_to("../fetcher/cli.js")  # as npm does
    built = await enclave.build(manifest, folder / "a.bundle", dev=True, gramine=backend != "sim")
    async with enclave.Runner(dev=True, backend=backend, connect_to=routes) as runner:
        yield lambda code: runner.run(built.path, args=probe(code))


async def test_git_clones_commits_and_pushes_over_tls(run, served, backend):
    result = await run(f"""
        import os, subprocess
        def git(words):
            subprocess.run(["git", *words.split()], check=True)
        git("clone -q --recurse-submodules https://git.example.test/main /tmp/work")
        os.chdir("/tmp/work")
        with open("copy.txt", "w") as file:
            file.write(open("part/inner.txt").read())
        git("add copy.txt")
        git("-c user.name=a -c user.email=a@example.test commit -qm second")
        git("push -q origin HEAD:{backend}")
    """)
    assert (result.exit_code, result.stderr, result.report.denials) == (0, b"", ())
    assert git(served / "main", "show", f"{backend}:copy.txt") == "inner"


async def test_git_keeps_to_the_manifests_hosts_and_authorities(run):
    result = await run("""
        import subprocess
        for host in ("other", "unlisted"):
            print(subprocess.call(["git", "ls-remote", f"https://{host}.example.test/main"]))
    """)
    assert result.stdout == b"128\n128\n"
    untrusted, unlisted = result.stderr.decode().splitlines()
    assert "certificate" in untrusted
    assert "Could not resolve host" in unlisted
    assert [each.host for each in result.report.denials] == ["unlisted.example.test"]


async def test_node_runs_an_mcp_server_that_trusts_what_the_agent_trusts(run):
    result = await run("""
        import asyncio, json
        from mcp import ClientSession, StdioServerParameters, stdio_client

        async def main():
            server = StdioServerParameters(command="node_modules/.bin/fetcher")
            async with stdio_client(server) as streams, ClientSession(*streams) as session:
                await session.initialize()
                for host in ("git", "other"):
                    url = f"https://{host}.example.test/main/HEAD"
                    reply = await session.call_tool("get", {"url": url})
                    print(json.dumps(reply.content[0].text))

        asyncio.run(main())
    """)
    assert result.exit_code == 0, result.stderr.decode()
    trusted, untrusted = map(json.loads, result.stdout.splitlines())
    assert trusted == "ref: refs/heads/main\n"
    assert "subtree violation" in untrusted or "unspecified certificate verification" in untrusted
