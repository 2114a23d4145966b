"""A sweep's log takes the sweep's output, and nobody else's."""

import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from orchestrator.driver.logfile import logging_to
from orchestrator.terminal import say


def speak(who):
    print(f"{who} prints")
    print(f"{who} complains", file=sys.stderr)
    logging.getLogger("some.library").warning("%s logs", who)


def lines(who):
    return [f"{who} {verb}" for verb in ("prints", "complains", "logs")]


def in_a_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function, *arguments).result()


def test_a_sweep_in_a_thread_leaves_the_callers_output_alone(tmp_path, capsys, caplog):
    before = (sys.stdout, sys.stderr, threading.Thread.start, list(logging.root.handlers))
    turn = threading.Barrier(2, timeout=30)

    def sweep():
        with logging_to(tmp_path / "log"):
            speak("sweep")
            in_a_thread(speak, "mirror")
            say("a message for the user")
            turn.wait()
            turn.wait()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(sweep)
        turn.wait()
        speak("caller")
        in_a_thread(speak, "server")
        handlers = list(logging.root.handlers)
        logging.root.addHandler(added := logging.NullHandler())
        turn.wait()
        running.result()
    assert logging.root.handlers == [*handlers, added]
    logging.root.removeHandler(added)
    assert before == (sys.stdout, sys.stderr, threading.Thread.start, handlers)
    logged = [line.partition(": ")[2] for line in (tmp_path / "log").read_text().splitlines()]
    assert logged == lines("sweep") + lines("mirror")
    assert capsys.readouterr() == (
        "caller prints\nserver prints\n",
        "a message for the user\ncaller complains\nserver complains\n",
    )
    assert caplog.messages == ["caller logs", "server logs"]


def test_a_library_that_adds_a_handler_as_it_is_imported_stays_off_the_terminal(tmp_path, capfd):
    with logging_to(tmp_path / "log"):
        library = logging.Logger("noisy")
        library.addHandler(logging.StreamHandler(sys.__stderr__))
        library.warning("via http://me:secret@proxy")
    assert capfd.readouterr() == ("", "")
    assert (tmp_path / "log").read_text().endswith("noisy: via http://***@proxy\n")


def test_two_sweeps_that_overlap_keep_their_own_logs(tmp_path, capsys):
    turn = threading.Barrier(2, timeout=30)

    def first():
        with logging_to(tmp_path / "first"):
            turn.wait()
            turn.wait()
            speak("first")

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(first)
        turn.wait()
        with logging_to(tmp_path / "second"):
            turn.wait()
            running.result()
            speak("second")
    print("afterwards")
    assert capsys.readouterr().out == "afterwards\n"
    for name in ("first", "second"):
        assert [line.partition(": ")[2] for line in (tmp_path / name).read_text().splitlines()] == lines(name)
