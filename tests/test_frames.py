"""Reading the frames of a thread that runs on meanwhile."""

import gc
import subprocess
import sys
import threading

from recbench.frames import frames_of

DEPTH = 900  # So that the frames fill blocks of memory, which are unmapped when it leaves them.


def read_a_thread_that_ends_during_a_collection():
    is_deep, may_end = threading.Event(), threading.Event()

    def descend(depth):
        if depth:
            return descend(depth - 1)
        is_deep.set()
        return may_end.wait()

    thread = threading.Thread(target=descend, args=[DEPTH], daemon=True)
    thread.start()
    is_deep.wait()
    gc.collect()
    gc.set_threshold(100)
    gc.callbacks.append(lambda *_: (may_end.set(), thread.join()))
    frames = list(frames_of(thread.ident))
    assert may_end.is_set()
    assert gc.get_threshold()[0] == 100
    assert [frame.f_code.co_name for frame in frames].count("descend") == DEPTH + 1


def test_a_thread_may_leave_its_frames_while_they_are_read():
    reader = subprocess.run([sys.executable, __file__], capture_output=True, text=True, check=False)
    assert reader.returncode == 0, reader.stderr


if __name__ == "__main__":
    read_a_thread_that_ends_during_a_collection()
