import json
import tomllib

import tomli_w

from attest.identity import BrokerIdentity
from enclave.events.report import Report
from enclave.manifest import load_manifest

BASE = {
    "agent": {"name": "probe", "entry": "agent"},
    "files": [
        {"path": "/in", "mode": "read"},
        {"path": "/out", "mode": "write"},
        {"path": "/srv/deep/er", "mode": "read"},
    ],
    "network": [{"host": "a.example", "port": 443}, {"host": "*.b.example", "port": 443}],
    "limits": {"memory": "100MiB", "processes": 8, "time": "90s", "cpus": 0.75},
}
EXITED = Report(outcome="exited", exit_code=0)


def parsed(folder, document=BASE, more=""):
    """The configuration that the real parser makes of a manifest."""
    text = ""
    for name, value in document.items():
        head, entries = (
            (f"[[{name}]]", value) if isinstance(value, list) else (f"[{name}]", [value])
        )
        text += "".join(f"{head}\n{tomli_w.dumps(entry)}" for entry in entries)
    (folder / "enclave.toml").write_text(text + more)
    return load_manifest(folder).config(BrokerIdentity(simulated=True, ca="", statement_key={}))


def following(advice, document=BASE):
    """Do as a user would: change the entries that are said to be there, and paste the rest."""
    document, pasted = json.loads(json.dumps(document)), []
    for lines in dict.fromkeys(filter(None, advice)):
        if "# change the one that is there" not in lines.partition("\n")[0]:
            pasted.append(lines)
            continue
        [(table, value)] = tomllib.loads(lines).items()
        if table == "limits":
            document[table] |= value
            continue
        keys = ["path"] if table == "files" else ["host", "port"]
        [there] = [old for old in document[table] if all(old[k] == value[0][k] for k in keys)]
        there |= value[0]
    return document, "\n".join(pasted)


def records(data: bytes):
    assert data.isascii()
    return [json.loads(line) for line in data.splitlines()]


def kinds(data: bytes):
    return [record["metadata"]["event_code"] for record in records(data)]
