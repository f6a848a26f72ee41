"""The standard library and the C library give the answers that they give on Debian."""

import json
import platform
import subprocess
import sys
import zoneinfo

import pytest
import pytest_asyncio

import enclave
from attest.errors import BadInput
from enclave.builder.machine import system
from enclave.bundle.layers import Layer
from tests.agents import probe, write_agent

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def answer(backend, tmp_path_factory):
    folder = tmp_path_factory.mktemp("system")
    manifest = write_agent(folder / "agent", agent={"env": {"TZ": "America/Sao_Paulo"}})
    built = await enclave.build(manifest, folder / "a.bundle", dev=True, gramine=backend != "sim")
    async with enclave.Runner(dev=True, backend=backend) as runner:

        async def answer(code):
            result = await runner.run(built.path, args=probe(code))
            assert (result.exit_code, result.report.denials) == (0, ()), result.stderr.decode()
            return result.stdout.decode()

        yield answer


async def test_time_zones(answer):
    code = """
        import datetime, os, subprocess, sys, time, zoneinfo
        show = "import time; print(time.strftime('%H:%M %Z', time.localtime(1.5e9)), flush=True)"
        exec(show)
        os.environ["TZ"] = "Asia/Kolkata"
        time.tzset()
        exec(show)
        for env in ({"TZ": "Pacific/Auckland"}, {}):
            subprocess.run([sys.executable, "-c", show], env=env, check=True)
        print(datetime.datetime.fromtimestamp(1.5e9, zoneinfo.ZoneInfo("US/Eastern")).tzname())
        print(*sorted(zoneinfo.available_timezones()))
    """
    *times, zones = (await answer(code)).splitlines()
    assert times == ["23:40 -03", "08:10 IST", "14:40 NZST", "02:40 UTC", "EDT"]
    strays = {"localtime", "build/etc/localtime"}  # Debian's and conda-forge's
    assert set(zones.split()) == zoneinfo.available_timezones() - strays


async def test_scripts_find_their_interpreters(answer):
    lines = ["/usr/bin/env python3", "/usr/bin/env -S python -u", "/usr/bin/env sh", "/usr/bin/sh"]
    lines.append("/usr/bin/env python{}.{}".format(*sys.version_info))
    code = f"""
        import os, subprocess
        for line in {lines}:
            with open("/tmp/script", "w") as file:
                file.write(f"#!{{line}}\\n" + ("print(7)" if "python" in line else "echo 7"))
            os.chmod("/tmp/script", 0o755)
            subprocess.run(["/tmp/script"], check=True)
    """
    assert await answer(code) == "7\n" * len(lines)


async def test_the_c_library_and_the_tables_in_etc(answer):
    code = """
        import ctypes, ctypes.util, grp, json, locale, mimetypes, platform, pwd, socket
        libc = ctypes.CDLL(ctypes.util.find_library("c"))
        libc.iconv_open.restype = ctypes.c_ssize_t
        print(json.dumps([
            [locale.setlocale(locale.LC_ALL, "C.UTF-8"), locale.nl_langinfo(locale.CODESET)],
            chr(libc.towupper(ord("é"))),
            [libc.iconv_open(name, b"UTF-8") != -1 for name in (b"UTF-16", b"CP1252", b"NONE")],
            [ctypes.util.find_library(name) for name in ("m", "z", "no-such")],
            [pwd.getpwuid(0).pw_name, pwd.getpwnam("nobody").pw_uid, grp.getgrnam("tty").gr_gid],
            [socket.getservbyname("postgresql"), socket.getservbyport(25)],
            socket.getprotobyname("udp"),
            mimetypes.guess_type("a.odt")[0],
            platform.freedesktop_os_release(),
            platform.processor(),
        ]))
    """
    natively = subprocess.check_output([sys.executable, "-c", *probe(code)], env={})
    found = json.loads(await answer(code))
    assert found == json.loads(natively)
    assert found[:3] == [["C.UTF-8", "UTF-8"], "É", [True, True, False]]
    assert found[-2] == platform.freedesktop_os_release()


async def test_devices_and_proc(answer):
    code = """
        import os
        print(len(open("/dev/urandom", "rb").read(5)), open("/dev/zero", "rb").read(1))
        print(os.readlink("/proc/self/exe"), "MemTotal" in open("/proc/meminfo").read())
        print(os.cpu_count() > 0, os.sysconf("SC_PHYS_PAGES") > 0)
    """
    assert await answer(code) == "5 b'\\x00'\n/usr/bin/python3 True\nTrue True\n"


@pytest.fixture
def layer(tmp_path):
    with open(tmp_path / "layer", "w+b") as file:
        yield Layer(file)


async def test_a_zone_that_would_silently_be_utc_is_refused(layer):
    with pytest.raises(BadInput, match="install tzdata"):
        system.check_time_zone({"TZ": "Asia/Tokyo"}, layer)
    layer.add(f"{system.ZONES}/Asia/Tokyo", b"")
    for zone in ("Asia/Tokyo", ":Asia/Tokyo", "", "UTC", "JST-9", "<+03>-3", "CET-1CEST,M3.5.0"):
        system.check_time_zone({"TZ": zone}, layer)
    for zone in ("asia/tokyo", "Asia/Tokio", "Asia/Tokyo ", f"{system.ZONES}/Asia/Toko"):
        with pytest.raises(BadInput, match=r"Did you mean .Asia/Tokyo"):
            system.check_time_zone({"TZ": zone}, layer)
    for zone in ("PST", "+02:00", "Asia"):
        with pytest.raises(BadInput, match="no such time zone"):
            system.check_time_zone({"TZ": zone}, layer)


async def test_the_build_checks_the_zone(tmp_path):
    manifest = write_agent(tmp_path / "agent", agent={"env": {"TZ": "Europe/Munich"}})
    with pytest.raises(BadInput, match="no such time zone"):
        await enclave.build(manifest, tmp_path / "a.bundle", dev=True)
