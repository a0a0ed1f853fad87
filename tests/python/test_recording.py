"""TILEHONE_RECORD in a process that forks."""

# The script holds the list's lock until a call waits for it, so the pool is forked while that call has the list open.
FORKS_DURING_A_CALL = """
import faulthandler, fcntl, glob, multiprocessing, os, sys, threading, time
import tilehone
from plain_torch import Linear, tokens

faulthandler.dump_traceback_later(300, exit=True)
path, layer = sys.argv[1], Linear("cpu")

def call(m):
    tilehone.linear(tokens("cpu", m, 384), layer.packed)

def times_open():
    return sum(os.path.realpath(link) == path for link in glob.glob("/proc/self/fd/*"))

call(1)
with open(path) as shapes:
    fcntl.flock(shapes, fcntl.LOCK_EX)
    caller = threading.Thread(target=call, args=(2,))
    caller.start()
    while times_open() < 2:
        time.sleep(0.01)
    with multiprocessing.get_context("fork").Pool(2):
        fcntl.flock(shapes, fcntl.LOCK_UN)
        caller.join()
        fcntl.flock(shapes, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(shapes, fcntl.LOCK_UN)
        call(37)
"""


def test_a_pool_forked_during_a_recording_call_keeps_no_lock(python, tmp_path):
    shapes = tmp_path.resolve() / "a8w8_blockscale_untuned_gemm.csv"
    done = python("-c", FORKS_DURING_A_CALL, shapes, TILEHONE_RECORD=tmp_path)
    assert done.returncode == 0, done.stderr
    assert shapes.read_text() == "M,N,K\n1,256,384\n2,256,384\n64,256,384\n"
