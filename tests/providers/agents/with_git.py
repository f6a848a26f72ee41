import os
import subprocess
from pathlib import Path

url = f"https://agent:{os.environ['GIT_PASSWORD']}@git.example.com/team/rules.git"
content = os.urandom(2 << 20)  # so that git pushes it in chunks


def git(*words):
    author = ["-c", "user.name=agent", "-c", "user.email=agent@example.com"]
    subprocess.run(["git", *author, *words], check=True, cwd="/tmp")


git("clone", "-q", url, "first")
Path("/tmp/first/rules").write_bytes(content)
git("-C", "first", "add", "rules")
git("-C", "first", "commit", "-qm", "Add the rules")
git("-C", "first", "push", "-q", "origin", "HEAD:main")
git("clone", "-q", "--branch", "main", url, "second")
assert Path("/tmp/second/rules").read_bytes() == content
