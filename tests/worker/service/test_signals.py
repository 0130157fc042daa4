import subprocess
import sys

SCRIPT = """
import signal, time
from ggufleet_worker.service.signals import until_signalled

with until_signalled(lambda: None):
    try:
        try:
            signal.raise_signal(signal.SIGTERM)
        except BaseException:
            print("swallowed")
        time.sleep(30)
        print("never stopped")
    finally:
        signal.raise_signal(signal.SIGINT)
        print("cleaned up")
print(signal.getsignal(signal.SIGTERM).name, signal.getsignal(signal.SIGALRM).name, signal.alarm(0))
"""


def test_a_swallowed_signal_comes_again_and_a_second_one_spares_the_clean_up():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True)
    assert output.splitlines() == ["swallowed", "cleaned up", "SIG_DFL SIG_DFL 0"]


FINISHING = """
import signal, time
from ggufleet_worker.service.signals import until_signalled

for second_signal in (False, True):
    work = [3, 2, 1]
    with until_signalled(lambda: None, lambda: bool(work)):
        signal.raise_signal(signal.SIGTERM)
        while work:
            time.sleep(0.06)
            if second_signal:
                signal.raise_signal(signal.SIGINT)
                time.sleep(30)
            work.pop()
        time.sleep(30)
        print("never stopped")
    print(len(work))
"""


def test_the_block_runs_on_until_its_work_is_finished_or_a_second_signal_comes():
    assert subprocess.check_output([sys.executable, "-c", FINISHING], text=True) == "0\n3\n"
