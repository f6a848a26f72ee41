"""The modules of CPython's own test suite that deal with the machine, by subject."""

SUBJECTS = {
    "files": """os posix shutil pathlib tempfile glob fileio file io stat filecmp fileinput
        posixpath mmap fcntl unicode_file""",
    "archives and formats": """tarfile zipfile gzip bz2 lzma zlib csv json configparser mailbox
        plistlib xml_etree sqlite3""",
    "processes": "subprocess signal popen pty selectors resource threading fork1 wait4",
    "time": "time datetime strftime strptime calendar zoneinfo",
    "users and system data": "pwd grp getpass locale _locale platform sysconfig mimetypes uuid",
}
MODULES = [f"test_{name}" for names in SUBJECTS.values() for name in names.split()]
