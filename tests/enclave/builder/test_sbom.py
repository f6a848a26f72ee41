"""The bill of materials is valid CycloneDX, true of the bundle, and measured with it."""

import hashlib
import json
import shutil
import tarfile
import tomllib

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from packageurl import PackageURL

from enclave.backends.measuring import read_bundle
from enclave.base.release import VERSION
from enclave.bundle.index import SBOM
from enclave.bundle.read import hash_bundle
from enclave.cli.main import main
from tests.enclave.builder.support import (
    WITH_REQUIREMENTS,
    build,
    tiny_bundle,
    write_agent,
    write_wheel,
)
from tests.support import REPOSITORY


def components_of(bundle):
    text = bundle.sbom.decode()
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    document = json.loads(text)
    components = [document["metadata"]["component"], *document["components"]]
    assert len({each["bom-ref"] for each in components}) == len(components)
    return {each["name"]: each for each in components}


def test_the_sbom_is_valid_and_names_what_the_bundle_holds(plain):
    bundle = read_bundle(plain.path)
    components = components_of(bundle)
    assert {"sample", "enclave-runner guest", "libc.so.6", "sh", "CA roots"} < components.keys()
    assert components["CPython"]["version"] == bundle.contents.python

    lock = tomllib.loads((plain.path.with_suffix("") / "enclave.lock").read_text())
    assert "Apache-2.0" in str(components["cryptography"]["licenses"])
    for package in lock["packages"]:
        component = components[package["name"]]
        purl = PackageURL.from_string(component["purl"])
        assert (purl.type, purl.name, purl.version) == ("pypi", package["name"], package["version"])
        downloads = component["externalReferences"][0]["hashes"]
        assert [f"sha256:{each['content']}" for each in downloads] == package["hashes"]

    with tarfile.open(plain.path, "r:") as tar:
        for component in components.values():
            if not (path := component["properties"][0]["value"]).endswith("/"):
                digest = hashlib.sha256(tar.extractfile(f"root{path}").read()).hexdigest()
                assert component["hashes"] == [{"alg": "SHA-256", "content": digest}]


def test_the_schema_would_notice_a_faulty_sbom(plain):
    faulty = read_bundle(plain.path).sbom.decode().replace('"SHA-256"', '"SHA256"')
    assert "SHA256" in str(JsonStrictValidator(SchemaVersion.V1_6).validate_str(faulty))


def test_a_changed_sbom_changes_the_measurement(plain, tmp_path, capsys):
    path = tmp_path / "edited.bundle"
    path.write_bytes(plain.path.read_bytes().replace(b"pkg:pypi/certifi@", b"pkg:pypi/certify@"))
    edited = hash_bundle(path)
    assert edited.altered == (SBOM,)
    assert edited.digest != plain.measurement
    assert main(["inspect", str(path), "--sbom"]) == 1
    assert "has been altered" in capsys.readouterr().err


@pytest.mark.slow
def test_the_sbom_names_no_index_and_no_credential(plain, tmp_path):
    files = {"own/__init__.py": "", "own.libs/libown-1a2b.so.3": "grafted"}
    wheel = write_wheel(tmp_path / "private-hunter2", "Own_Lib", "1.0+corp", files)
    folder = shutil.copytree(plain.path.with_suffix(""), tmp_path / "agent")
    manifest = WITH_REQUIREMENTS + '[[files]]\npath = "/data"\nfrom = "d"\nmode = "measured"\n'
    needs = f"own-lib @ {wheel.as_uri()}\n"
    write_agent(folder, {"enclave.toml": manifest, "requirements.txt": needs, "d/a": "1"})
    bundle = read_bundle(build(folder).path)
    components, before = components_of(bundle), components_of(read_bundle(plain.path))
    assert b"hunter2" not in bundle.sbom
    assert b"://" not in bundle.sbom
    assert components["own-lib"]["purl"] == "pkg:pypi/own-lib@1.0%2Bcorp"
    [download] = components["own-lib"]["externalReferences"][0]["hashes"]
    assert download["content"] == hashlib.sha256(wheel.read_bytes()).hexdigest()
    assert {"libown-1a2b.so.3", "/data"} < components.keys()
    assert components["sample"] != before["sample"]
    assert components["enclave-runner guest"] == before["enclave-runner guest"]


def test_inspect_prints_the_sbom_or_says_that_there_is_none(plain, tmp_path, capsys):
    assert main(["inspect", str(plain.path), "--sbom"]) == 0
    assert json.loads(capsys.readouterr().out)["bomFormat"] == "CycloneDX"
    assert main(["inspect", str(tiny_bundle(tmp_path / "a.bundle")), "--sbom"]) == 2
    assert "no readable bill of materials" in capsys.readouterr().err


def test_the_release_that_it_names_is_the_projects():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert project["version"] == VERSION
