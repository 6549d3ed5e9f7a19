"""These tests exercise the pool that runs rewards and tools."""

import functools
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import wait
from contextlib import closing, suppress

import psutil
import pytest

from asyncrl import load_config
from asyncrl.tasks.rewards.load import reward_pool
from asyncrl.tasks.rewards.response import Response
from asyncrl.tasks.workers.pool import Pool, PoolLimits
from asyncrl.tasks.workers.process import CallResult
from tests.test_rewards import REFERENCE, reward_in

SOURCE = """
import multiprocessing, os, time
calls = []
def score(solution_str):
    calls.append(solution_str)
    if solution_str == 'hang': time.sleep(600)
    if solution_str == 'crash': os._exit(1)
    if solution_str == 'once' and calls.count('once') == 1: raise OSError
    if solution_str == 'child':
        with multiprocessing.Pool(1) as pool: return pool.apply(score, ['fine'])
    return 1
"""


@pytest.fixture
def open_pool(tmp_path):
    def open_pool(*overrides):
        config = load_config(None, [f"reward.fn={reward_in(tmp_path, SOURCE)}", *overrides])
        return closing(reward_pool(config.reward, start_s=120))

    return open_pool


def submit(pool, text, group=None):
    return pool.submit(Response(text, REFERENCE), group)


def test_an_error_is_tried_again_and_a_crash_is_survived(open_pool):
    with open_pool("reward.max_workers=1") as pool:
        once, crash, fine = (submit(pool, text).result(120) for text in ("once", "crash", "fine"))
    assert (once.value.reward, once.retries) == (1, 1)
    assert (crash.value, "died" in crash.error) == (None, True)
    assert (fine.value.reward, fine.retries) == (1, 0)


def test_a_reward_can_start_processes(open_pool):
    with open_pool() as pool:
        assert submit(pool, "child").result(120).value.reward == 1


def test_more_calls_that_never_end_than_workers(open_pool):
    with open_pool("reward.max_workers=2", "reward.timeout_s=0.5", "reward.retries=0") as pool:
        hung = [submit(pool, "hang") for _ in range(5)]
        assert submit(pool, "fine").result(120).value.reward == 1
        assert all("reward.timeout_s=0.5" in future.result(120).error for future in hung)


def test_a_slow_group_holds_up_no_other(open_pool):
    with open_pool("reward.max_workers=4", "reward.timeout_s=600") as pool:
        slow = [submit(pool, "hang", group=0) for _ in range(8)]
        for group in range(1, 20):
            assert submit(pool, "fine", group).result(120).value.reward == 1
        assert not any(future.done() for future in slow)


def test_a_group_that_has_failed_is_not_scored_further(open_pool):
    with open_pool("reward.max_workers=1", "reward.retries=0") as pool:
        futures = [submit(pool, text, group=0) for text in ("crash", "hang", "hang")]
        assert all("died" in future.result(120).error for future in futures)


def soon(condition, within_s=20):
    deadline = time.monotonic() + within_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


# This loader's function runs a job as Python, and returns what the job names `value`. The loader
# is a call of eval, so that a worker need not import this module.
LOAD_PYTHON = functools.partial(
    eval,
    "lambda job: exec(PRELUDE + job, names := {}) or names.get('value')",
    {"PRELUDE": "import multiprocessing, os, signal, subprocess, sys, time\n"},
)


def python_pool(max_workers=1, retries=0):
    return closing(Pool(LOAD_PYTHON, PoolLimits(1, max_workers, 60, "timeout_s", 120, retries)))


def result_of(future):
    assert soon(future.done)
    return future.result()


def until_there_is(path):
    return f"while not os.path.exists('{path}'): time.sleep(0.01)\n"


@pytest.mark.slow
def test_a_call_can_be_cancelled_while_it_runs_or_waits(tmp_path):
    log, go = tmp_path / "log", tmp_path / "go"
    note = f"with open('{log}', 'a') as log: log.write('x')\n"
    with python_pool(retries=3) as pool:
        running = pool.submit(note + until_there_is(go) + "1 / 0", group=0)
        waiting, kept = pool.submit(note, group=0), pool.submit("time.sleep(0.4)", group=0)
        assert soon(log.exists)
        assert running.cancel() and waiting.cancel()
        go.touch()
        assert result_of(kept).error is None
        assert result_of(pool.submit("value = 1")).value == 1
    assert log.read_text() == "x"


def test_a_finished_call_that_was_cancelled_stops_nothing(tmp_path):
    began, go = tmp_path / "began", tmp_path / "go"
    with python_pool() as pool:
        running = pool.submit(f"open('{began}', 'w')\n" + until_there_is(go))
        assert soon(began.exists)
        running.cancel()
        go.touch()
        assert result_of(pool.submit("value = 1")).value == 1


def refuse(*_):
    raise OSError("Too many open files")


@pytest.mark.parametrize("how", ["is refused", "exits at once"])
def test_a_worker_that_cannot_start_fails_every_call(monkeypatch, how):
    if how == "is refused":
        monkeypatch.setattr("asyncrl.tasks.workers.pool.Worker", refuse)
    else:
        monkeypatch.setattr("asyncrl.tasks.workers.process.PROGRAM", "pass", raising=False)
    with python_pool() as pool:
        for _ in ("pending", "later"):
            assert soon((future := pool.submit("")).done)
            assert isinstance(future.exception(), OSError | RuntimeError)


@pytest.mark.slow
def test_the_pool_goes_on_when_an_extra_worker_cannot_start(monkeypatch, tmp_path):
    def refuse_and_release(*_):
        (tmp_path / "go").touch()
        refuse()

    with python_pool(max_workers=4) as pool:
        result_of(pool.submit(""))
        monkeypatch.setattr("asyncrl.tasks.workers.pool.Worker", refuse_and_release)
        futures = [pool.submit(until_there_is(tmp_path / "go") + "value = 1") for _ in range(3)]
        assert [result_of(future).value for future in futures] == [1, 1, 1]


@pytest.fixture(scope="module")
def shared_pool():
    with python_pool() as pool:
        yield pool


@pytest.mark.parametrize(("child", "code"), [("1 / 0", 1), ("pass", 0), ("sys.exit(3)", 3)])
def test_a_forked_child_answers_no_call(shared_pool, child, code):
    jobs = [f"value = {number}" for number in range(14)]
    jobs[3] += f"\nif os.fork() == 0: {child}\nelse: time.sleep(0.05)"
    futures = [shared_pool.submit(job) for job in jobs]
    assert [result_of(future).value for future in futures] == list(range(14))
    assert result_of(shared_pool.submit("value = os.wait()[1] >> 8")).value == code


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("value = lambda: 1", "pickle"),
        (lambda: 1, "pickle"),
        ("class It:\n  def __reduce__(self): return int, ('x',)\nvalue = It()", "invalid literal"),
        ("sys.exit(2)", "SystemExit: 2"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("input()", "EOFError"),
        ("raise ValueError('a' + chr(0xD800))", "a\\ud800"),
    ],
    ids=["value", "job", "unpickling", "exit", "interrupt", "input", "surrogate"],
)
def test_a_bad_call_is_an_error_of_that_call_alone(shared_pool, job, message):
    worker = result_of(shared_pool.submit("value = os.getpid()")).value
    assert message in result_of(shared_pool.submit(job)).error
    assert result_of(shared_pool.submit("value = os.getpid()")).value == worker


def test_a_workers_children_still_end_on_signals(shared_pool):
    job = """
(forked := multiprocessing.Process(target=time.sleep, args=(60,))).start()
forked.terminate()
(program := subprocess.Popen(['sleep', '60'])).terminate()
forked.join(10)
value = forked.exitcode, program.wait(10)
"""
    assert result_of(shared_pool.submit(job)).value == (-15, -15)


def leave_children(path):
    """Return a job that leaves a forked child, a group and an orphaned session, and notes them."""
    return f"""
if (forked := os.fork()) == 0: time.sleep(100); os._exit(0)
grouped = subprocess.Popen(['sleep', '100'], process_group=0).pid
orphan = subprocess.check_output('setsid sleep 100 >/dev/null & echo $!', shell=True, text=True)
with open('{path}.new', 'w') as file: print(os.getpid(), forked, grouped, orphan, file=file)
os.rename('{path}.new', '{path}')
"""


def assert_all_end(processes):
    def running():
        found = []
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                found += [process] if process.status() != psutil.STATUS_ZOMBIE else []
        return found

    try:
        assert soon(lambda: not running(), within_s=10)
    finally:
        for process in running():
            process.kill()


def noted(path):
    assert soon(path.exists, within_s=120)
    return [psutil.Process(int(pid)) for pid in path.read_text().split()]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["is closed", "dies"])
def test_all_descendants_end_with_their_worker(tmp_path, ending):
    with python_pool() as pool:
        pool.submit(leave_children(tmp_path / "pids"))
        processes = noted(tmp_path / "pids")
        last = pool.submit("os._exit(1)" if ending == "dies" else "")
        if ending == "is closed":
            pool.close()
        assert_all_end(processes)
        if ending == "dies":
            assert "died" in result_of(last).error


OWNER = """
import pickle, sys
from asyncrl.tasks.workers.pool import Pool, PoolLimits
pool = Pool(pickle.loads(bytes.fromhex(sys.argv[1])), PoolLimits(1, 1, 100, 'timeout_s', 120))
print(pool.submit(sys.argv[2]).result(100).value, flush=True)
pool.close()
"""


def start_owner(job):
    """The pool's process has a session of its own, so that its signals can reach no test."""
    words = [sys.executable, "-c", OWNER, pickle.dumps(LOAD_PYTHON).hex(), job]
    return subprocess.Popen(words, stdout=subprocess.PIPE, text=True, start_new_session=True)


@pytest.mark.slow
def test_a_script_that_signals_its_group_stops_nothing():
    job = """
subprocess.run(['bash', '-c', "trap 'kill 0' EXIT"])
for name in ('SIGINT', 'SIGHUP', 'SIGUSR1'): os.killpg(0, getattr(signal, name))
value = os.getpgid(0) == os.getpid() != os.getsid(0)
"""
    with start_owner(job) as owner:
        assert (owner.communicate(timeout=120)[0], owner.returncode) == ("True\n", 0)


@pytest.mark.slow
def test_a_busy_worker_and_its_descendants_end_when_their_owner_is_killed(tmp_path):
    with start_owner(leave_children(tmp_path / "pids") + "n = 9; n**n**n") as owner:
        processes = noted(tmp_path / "pids")
        owner.kill()
        assert_all_end(processes)


def test_groups_that_time_out_hold_up_none_of_thousands_of_calls(monkeypatch):
    made, may_begin = [], threading.Event()

    class Worker:
        """This worker has no process. The calls of one group in twenty time out."""

        is_usable = True
        close = kill = begin_to_kill = lambda self: None

        def load(self, *_):
            return CallResult({})

        def call(self, group, *_):
            may_begin.wait()
            made.append(group)
            return CallResult(group) if group % 20 else CallResult(error="timed out")

    monkeypatch.setattr("asyncrl.tasks.workers.pool.Worker", Worker)
    with python_pool(retries=1) as pool:
        groups = [group for group in range(512) for _ in range(8)]
        futures = [pool.submit(group, group) for group in groups]
        may_begin.set()
        assert not wait(futures, 120).not_done
    assert [future.result().value for future in futures] == [g if g % 20 else None for g in groups]
    assert made[:9] == [0] + [1] * 8  # a group that has timed out goes last
