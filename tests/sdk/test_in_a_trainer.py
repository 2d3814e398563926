"""What a training process does to a client. Each script must exit cleanly, by itself."""

import os
import sys
import textwrap

import pytest

from support.processes import Server, run
from support.samples import ENV, algo_id, conv, timed

PREAMBLE = """
import gc, multiprocessing, os, sys, threading, time
import convcache
from convcache import Environment, Measurement, Problem

ENV = Environment("NVIDIA H100 80GB HBM3", "cudnn", "9.23.0")
def conv(batch=32):
    return Problem.convolution((batch, 64, 56, 56), (64, 64, 3, 3), padding=1)
def tune(problem):
    return [Measurement(name="local", seconds=1)]
def seconds(cache):
    return cache.lookup(ENV, conv()).seconds
def in_child(work):
    if not (pid := os.fork()):
        work()
        sys.exit()  # Not os._exit: the interpreter's whole clean-up runs.
    assert (status := os.waitpid(pid, 0)[1]) == 0, status
"""


@pytest.fixture
def script(server, namespace, cache, tmp_path):
    cache.record(ENV, conv(), [timed(7, 1.5)])

    def script(code, **variables):
        path = tmp_path / "train.py"
        path.write_text(PREAMBLE + textwrap.dedent(code))
        defaults = {"CONVCACHE_SERVER": server.address, "CONVCACHE_NAMESPACE": namespace}
        done = run(sys.executable, path, env=os.environ | defaults | variables, timeout=120)
        assert done.returncode == 0, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return script


def test_a_forked_child_keeps_its_answers_and_stays_off_the_network(script):
    done = script("""
        cache = convcache.connect(timeout=60)
        assert seconds(cache) == 1.5

        def work():
            assert seconds(cache) == 1.5
            assert cache.lookup(ENV, conv(1)) is None
            assert cache.record(ENV, conv(1), []) is False
            assert cache.get_or_tune(ENV, conv(2), tune).name == "local"
            assert convcache.connect().lookup(ENV, conv()) is None
            cache.close()
            gc.collect()

        for _ in range(10):
            in_child(work)
            cache.refresh()
            assert seconds(cache) == 1.5
        assert cache.lookup(ENV, conv(2)) is None
    """)
    assert "was forked after gRPC had started" in done.stderr


def test_a_fork_while_other_threads_are_in_the_client(script):
    script("""
        cache = convcache.connect(timeout=60)

        def spin():
            while True:
                cache.refresh()
                cache.lookup(ENV, conv())

        seconds(cache)
        for _ in range(3):
            threading.Thread(target=spin, daemon=True).start()
        gc.freeze()  # Or each child would copy the whole heap as it exits.
        for _ in range(40):
            in_child(lambda: cache.get_or_tune(ENV, conv(1), tune))
    """)


@pytest.mark.slow
def test_forks_between_short_lived_clients_do_not_hang_the_parent(script):
    script("""
        for _ in range(300):
            with convcache.connect(strict=True, timeout=60) as cache:
                assert seconds(cache) == 1.5
            for _ in range(5):
                if not (pid := os.fork()):
                    os._exit(0)
                os.waitpid(pid, 0)
    """)


def test_a_child_forked_before_any_call_connects(script):
    done = script("""
        cache = convcache.connect(strict=True, timeout=60)
        in_child(lambda: print(seconds(cache)))
    """)
    assert done.stdout == "1.5\n"


def test_a_fork_in_an_outage_or_inside_tune(script, nobody):
    script(f"""
        down = convcache.connect("{nobody}")
        down.record(ENV, conv(), [])
        def work():
            assert down.stats.held == 0
        in_child(work)

        def forking_tune(problem):
            in_child(lambda: None)
            return tune(problem)
        assert convcache.connect(timeout=60).get_or_tune(ENV, conv(1), forking_tune).name == "local"
    """)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_client_is_pickled_to_new_processes(script, method):
    done = script(f"""
        if __name__ == "__main__":
            cache = convcache.connect(strict=True, timeout=60)
            answer = cache.lookup(ENV, conv())
            del os.environ["CONVCACHE_SERVER"], os.environ["CONVCACHE_NAMESPACE"]
            os.environ["CONVCACHE_SERVER"] = "unix:nowhere"
            with multiprocessing.get_context("{method}").Pool(2) as pool:
                assert pool.starmap(cache.lookup, [(ENV, conv())] * 4) == [answer] * 4
                print(answer.seconds)
    """)
    assert done.stdout == "1.5\n"


@pytest.mark.parametrize("variable", ["http_proxy", "https_proxy", "grpc_proxy"])
def test_a_proxy_variable_is_ignored(script, nobody, variable):
    proxy = {variable: f"http://{nobody}", "no_proxy": "", "no_grpc_proxy": ""}
    assert script("print(seconds(convcache.connect(strict=True)))", **proxy).stdout == "1.5\n"


def test_an_exit_without_close_is_quiet(script):
    assert script("seconds(cache := convcache.connect(timeout=60))").stderr == ""


def test_an_exit_without_close_says_what_was_lost(script, nobody):
    done = script(f'convcache.connect("{nobody}").record(ENV, conv(), [])')
    assert "results lost: 1" in done.stderr


def test_so_does_the_exit_of_a_child_of_multiprocessing(script, nobody):
    done = script(f"""
        record = convcache.connect("{nobody}").record
        child = multiprocessing.get_context("fork").Process(target=record, args=(ENV, conv(), []))
        child.start()
        child.join()
    """)
    assert "results lost: 1" in done.stderr


def test_an_exit_without_close_sends_the_queue(script, sqlite_url, connect):
    with Server(sqlite_url) as server:
        script(
            f"""
            import signal
            convcache._transport.fail_open._FIRST_COOL_DOWN = 9999
            cache = convcache.connect(timeout=3)
            os.kill({server.process.pid}, signal.SIGSTOP)
            assert cache.lookup(ENV, conv()) is None
            assert not cache.record(ENV, conv(), [Measurement(name="held")])
            os.kill({server.process.pid}, signal.SIGCONT)
            """,
            CONVCACHE_SERVER=server.address,
        )
        assert algo_id(connect(server.address).lookup(ENV, conv())) == -1


def test_a_fork_just_after_a_look_up_is_quiet(script):
    done = script("""
        cache = convcache.connect(timeout=60)
        for _ in range(100):
            cache.refresh()
            assert seconds(cache) == 1.5
            if not (pid := os.fork()):
                os._exit(0)
            os.waitpid(pid, 0)
    """)
    # An open stream would make each fork print. A race inside gRPC makes one in hundreds print.
    lines = done.stderr.splitlines()
    assert len(lines) < 5, done.stderr
    from_that_race = "skipping fork() handlers", "file descriptor was created pre fork"
    assert [line for line in lines if not line.endswith(from_that_race)] == []


def test_ctrl_c_in_a_look_up_gives_no_later_one_its_answer(script):
    script("""
        import signal
        cache = convcache.connect(timeout=60, strict=True)
        cache.record(ENV, conv(1), tune(None))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for step in range(200):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-5 + step * 3e-6)
                cache._server.answers(ENV, [conv(1).fingerprint], None)
                time.sleep(0.1)
            except KeyboardInterrupt:
                cache.refresh()
                assert seconds(cache) == 1.5
    """)


@pytest.mark.parametrize("kind", ["RuntimeError", "ValueError"])
@pytest.mark.parametrize("call", ["cache.lookup(ENV, conv())", "cache.environments()"])
def test_what_a_signal_handler_raises_during_a_call_reaches_the_job(script, kind, call):
    done = script(f"""
        import signal, socket

        def handler(number, frame):
            del number, frame
            raise {kind}("a worker was killed")

        signal.signal(signal.SIGALRM, handler)
        silent, kept = socket.create_server(("127.0.0.1", 0)), []
        cache = convcache.connect(f"127.0.0.1:{{silent.getsockname()[1]}}", timeout=10)
        threading.Thread(target=lambda: kept.append(silent.accept()) or signal.alarm(1)).start()
        try:
            {call}
        except Exception as error:
            print(repr(error))
    """)
    assert (done.stdout, done.stderr) == (f"{kind}('a worker was killed')\n", "")


def test_so_does_what_it_raises_while_the_client_starts_a_thread(script):
    done = script("""
        import signal

        def handler(*_):
            threading.Thread.start = start
            raise RuntimeError("a worker was killed")

        signal.signal(signal.SIGALRM, handler)
        start = threading.Thread.start
        threading.Thread.start = lambda _: signal.raise_signal(signal.SIGALRM)
        try:
            seconds(convcache.connect(timeout=60))
        except RuntimeError as error:
            print(error)
    """)
    assert done.stdout == "a worker was killed\n"


@pytest.mark.parametrize("threads", [0, 1, 2])
def test_a_process_that_is_out_of_threads_still_looks_up_and_exits(script, threads):
    script(f"""
        start, allowed = threading.Thread.start, iter(range({threads}))

        def start_if_allowed(thread):
            if next(allowed, None) is None:
                raise RuntimeError("can't start new thread")
            start(thread)

        threading.Thread.start = start_if_allowed
        assert seconds(convcache.connect(timeout=60, strict=True)) == 1.5
    """)
