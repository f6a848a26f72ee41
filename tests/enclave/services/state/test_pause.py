"""The pause on Linux, as an agent that starts and stops processes of its own meets it."""

import pytest

pytestmark = pytest.mark.slow

FORKS = """
import signal, threading
def state(pid):
    return Path(f'/proc/{pid}/stat').read_text().rpartition(')')[2].split()[0]
sleeper = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)'])
sleeper.send_signal(signal.SIGSTOP)
os.waitpid(sleeper.pid, os.WUNTRACED)
numbers = []
def ask():
    for number in range(10):
        Path('f').write_text(str(number))
        numbers.append(checkpoint())
(thread := threading.Thread(target=ask)).start()
statuses = set()
while thread.is_alive():
    if not (pid := os.fork()):
        time.sleep(0.02)
        os._exit(7)
    statuses.add(os.waitpid(pid, os.WUNTRACED)[1] >> 8)  # as a shell waits
    statuses.add(subprocess.call([sys.executable, '-Sc', 'import os; os._exit(7)']))
print(len(set(numbers)), statuses, state(sleeper.pid))
"""


async def test_an_agent_never_finds_a_child_stopped_or_continued_by_a_checkpoint(stage):
    assert await stage.output(await stage.order(), FORKS) == "10 {7} T\n"
