"""What the process around a program does to it: forks, Ctrl-C, and writes to its file."""

import contextlib
import gc
import os
import signal
import threading
import traceback

import depute
import numpy as np
import pytest
import torch
from models import close, exported, python
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
SECONDS_OF_A_HANG = 120


@torch.library.custom_op("host::pause", mutates_args=())
def pause(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


pause.register_fake(torch.empty_like)


class Cached(nn.Module):
    """Counts its calls, and adds each to one row of a cache in place, before it does `rest` with the cache's sum."""

    def __init__(self, rest):
        super().__init__()
        self.rest = rest
        self.register_buffer("cache", torch.zeros(4, 256))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, row, *others):
        self.calls.add_(1)
        self.cache.index_copy_(0, row, self.calls.expand(1, 256))
        return self.rest(self.cache.sum(0), *others)


ROW = np.array([1])


def assert_state_after(session, calls):
    state = session.state()
    assert state["calls"] == calls
    assert (state["cache"] == np.array([[0], [calls], [0], [0]])).all()


def in_child(work):
    child = os.fork()
    if child == 0:
        signal.alarm(SECONDS_OF_A_HANG)
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


@contextlib.contextmanager
def in_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield
    finally:
        thread.join()


def test_a_program_with_threads_runs_and_is_dropped_in_a_child_and_its_child():
    model, x = nn.Linear(256, 256), torch.randn(64, 256)
    programs = [depute.to_backend(exported(model, x), threads=3)]
    expected = programs[0](x.numpy())

    def call():
        assert (programs[0](x.numpy()) == expected).all()

    def call_fork_and_drop():
        call()
        in_child(call)
        programs.clear()
        gc.collect()

    in_child(call_fork_and_drop)
    call()


class Calls(torch.utils.data.Dataset):
    def __init__(self, program, rows):
        self.program, self.rows = program, rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.program(self.rows[index])


def test_a_data_loaders_workers_call_a_program():
    model, rows = nn.Linear(256, 256), torch.randn(4, 64, 256)
    program = depute.to_backend(exported(model, rows[0]), threads=2)
    program(rows[0])
    loader = torch.utils.data.DataLoader(
        Calls(program, rows), num_workers=2, multiprocessing_context="fork", timeout=SECONDS_OF_A_HANG
    )
    close(torch.cat(list(loader)), model(rows))


def test_a_child_has_the_state_from_before_the_call_that_another_thread_was_in():
    entered, resume = threading.Event(), threading.Event()
    parent = os.getpid()

    def kernel(x):
        if x[0] == 2 and os.getpid() == parent:
            entered.set()
            resume.wait(SECONDS_OF_A_HANG)
        return x

    session = depute.to_backend(exported(Cached(pause), torch.tensor(ROW)), kernels={"host::pause": kernel}).session(2)
    session(ROW)

    def go_on():
        assert_state_after(session, 1)
        assert session(ROW)[0] == 2
        assert_state_after(session, 2)

    with in_thread(lambda: session(ROW)):
        entered.wait(SECONDS_OF_A_HANG)
        try:
            in_child(go_on)
        finally:
            resume.set()
    assert_state_after(session, 2)


@pytest.mark.parametrize("target", ["cpu", "cpu:except_op=aten.sin"])
def test_a_fork_at_any_point_of_a_call_leaves_whole_state(target):
    model = Cached(lambda total: total.expand(256, 256).sin() @ total.expand(256, 256))
    session = depute.to_backend(exported(model, torch.tensor(ROW)), target).session(2)
    stop = threading.Event()

    def keep_calling():
        while not stop.is_set():
            session(ROW)

    def go_on():
        calls = session.state()["calls"]
        assert_state_after(session, calls)
        session(ROW)
        assert_state_after(session, calls + 1)

    with in_thread(keep_calling):
        try:
            for _ in range(30):
                in_child(go_on)
        finally:
            stop.set()


def counted_loop(total, steps):
    start = (torch.zeros_like(steps), total)
    return torch.while_loop(lambda at, _: at < steps, lambda at, x: (at + 1, x.sin()), start)[1]


def many_products(total, x):
    for _ in range(200):
        x = (x @ total.diag()).sin()
    return x


def once_it_computes(action):
    """Has the handler run when the process has worked for a while. Unlike the clock, that cannot come too early."""
    signal.signal(signal.SIGPROF, action)
    signal.setitimer(signal.ITIMER_PROF, 0.02)


@pytest.fixture
def timer():
    earlier = signal.getsignal(signal.SIGPROF)
    yield once_it_computes
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, earlier)


def test_ctrl_c_stops_a_loop_and_leaves_the_state(timer):
    session = depute.to_backend(exported(Cached(counted_loop), torch.tensor(ROW), torch.tensor(3))).session()
    session(ROW, np.array(3))
    with pytest.raises(KeyboardInterrupt):
        timer(signal.default_int_handler)
        session(ROW, np.array(2**62))
    assert_state_after(session, 1)
    assert session(ROW, np.array(0))[0] == 2


def test_ctrl_c_stops_one_long_delegate_and_leaves_the_state(timer):
    shapes = (None, ({0: torch.export.Dim("rows")},))
    program = exported(Cached(many_products), torch.tensor(ROW), torch.ones(2, 256), dynamic_shapes=shapes)
    later = []
    lowered = depute.to_backend(program)
    assert len(lowered.explain().data["delegates"]) == 1
    session = lowered.session(1)
    session(ROW, np.ones((2, 256), np.float32))
    long = np.ones((1 << 16, 256), np.float32)

    def count_then_interrupt(*_):
        """It runs three times only if the delegate keeps asking."""
        later.append(None)
        if len(later) == 3:
            raise KeyboardInterrupt
        timer(count_then_interrupt)

    with pytest.raises(KeyboardInterrupt):
        timer(count_then_interrupt)
        session(ROW, long)
    assert_state_after(session, 1)
    session(ROW, np.ones((2, 256), np.float32))
    assert_state_after(session, 2)


def test_a_handler_that_calls_the_running_session_is_refused(timer):
    session = depute.to_backend(exported(Cached(counted_loop), torch.tensor(ROW), torch.tensor(3))).session()
    session(ROW, np.array(3))
    with pytest.raises(depute.InputError, match="in the middle of a call"):
        timer(lambda *_: session.reset())
        session(ROW, np.array(2**62))
    assert_state_after(session, 1)


@pytest.mark.parametrize("open_file", [depute.load, depute.to_backend])
def test_saving_over_a_loaded_model_is_an_error_and_it_can_be_loaded_again(tmp_path, open_file):
    path, x = tmp_path / "model.pt2", torch.randn(3, 64)
    first, second = nn.Linear(64, 64), nn.Linear(64, 64)
    torch.export.save(exported(first, x), path)
    program = open_file(path)
    close(program(x), first(x))
    torch.export.save(exported(second, x), path)
    for use in (lambda: program(x), lambda: depute.to_backend(program), lambda: program.save(tmp_path / "copy")):
        with pytest.raises(depute.FormatError, match="model.pt2 was overwritten"):
            use()
    close(open_file(path)(x), second(x))


TRUNCATES_IN_A_CALL = """
import faulthandler, mmap, os, sys, depute, numpy

def truncate(x):
    os.truncate(sys.argv[1], 0)
    return x

faulthandler.enable()
program = depute.load(sys.argv[1], kernels={"host::pause": truncate})
faulthandler.disable()
faulthandler.enable()
try:
    program(numpy.ones((1, 256), numpy.float32))
except depute.FormatError:
    print("survived", flush=True)

with open(sys.argv[1], "w+b") as file:
    file.truncate(4096)
    own = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    own[0]
"""


def test_truncation_is_survived_beside_the_hosts_handler_which_still_gets_its_own_faults(tmp_path):
    class Paused(nn.Linear):
        def forward(self, x):
            return super().forward(pause(x))

    depute.to_backend(exported(Paused(256, 256), torch.ones(1, 256))).save(tmp_path / "model.dpt")
    done = python("-c", TRUNCATES_IN_A_CALL, tmp_path / "model.dpt")
    assert done.stdout == "survived\n" and done.returncode == -signal.SIGBUS, done.stderr
    assert "Bus error" in done.stderr
