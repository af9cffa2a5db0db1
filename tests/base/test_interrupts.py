"""A signal handler's exception reaches the program, and leaves saferepr whole."""

import textwrap

import pytest

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("either_recorder")]

# It raises a real signal at the nth point at which Python would look for one inside saferepr.
INTERRUPTER = """
import inspect, signal, sys
package = saferepr.__path__[0]

def is_interrupted(work, point):
    seen = 0
    def profile(frame, event, argument):
        nonlocal seen
        # Closing a generator shows as a call, but Python looks for no signal there.
        is_call = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if (is_call or event == "c_return") and frame.f_code.co_filename.startswith(package):
            seen += 1
            if seen == point:
                signal.raise_signal(signal.SIGUSR1)
    try:
        sys.setprofile(profile)
        work()
    except ERROR:
        return True
    finally:
        sys.setprofile(None)
    assert seen < point, f"the exception at point {point} was swallowed"
    return False
"""
HANDLERS = {
    "a function": "ERROR = TimeoutError\ndef handler(_, frame):\n    del frame\n    raise ERROR",
    "an object": "ERROR = RuntimeError\nclass Handler:\n"
    "    def __call__(self, *arguments):\n        raise ERROR\nhandler = Handler()",
    "Ctrl-C": "ERROR, handler = KeyboardInterrupt, signal.default_int_handler",
}


def interrupting(programs, handler, source, mode="watch"):
    setup = f"{INTERRUPTER}{HANDLERS[handler]}\nsignal.signal(signal.SIGUSR1, handler)\n"
    done = programs.run(programs.write(setup + textwrap.dedent(source)), mode=mode)
    assert done.status == 0, done.err
    return done.out


@pytest.mark.parametrize("mode", ["watch", "guard"])
@pytest.mark.parametrize("handler", HANDLERS)
def test_at_every_point_of_a_watched_call_and_a_repr(programs, handler, mode):
    source = """
        net, ids = nn.Embedding(4, 2).cuda(), torch.tensor([1]).cuda()
        def work():
            with torch.autocast("cuda"):
                result = net(ids)
                saferepr.describe([ids])
            return repr(result)
        work()
        points = 1
        while is_interrupted(work, points):
            points += 1
        state = torch.is_autocast_enabled(), torch.autocast_increment_nesting(), repr(ids)
        print(points > 200, *state, torch.is_grad_enabled())
        try:
            net(ids + 8).tolist()
        except RuntimeError:
            print(saferepr.diagnose().to_dict()["value"], saferepr.recover(ids).tolist())
    """
    assert interrupting(programs, handler, source, mode) == (
        "True False 1 tensor([1], device='cuda:0') True\n9 [1]\n"
    )


def test_at_every_point_of_a_loaders_batch(programs):
    source = """
        torch.cuda.init()
        def work():
            return next(iter(torch.utils.data.DataLoader([1], collate_fn=torch.tensor)))
        points = 1
        while is_interrupted(work, points) and torch.is_grad_enabled():
            points += 1
        print(points > 200, torch.is_grad_enabled(), work())
    """
    assert interrupting(programs, "a function", source) == "True True tensor([1])\n"


def test_a_segment_whose_export_was_interrupted_is_still_rescued(programs):
    source = """
        table, ids, kept = torch.ones(2).cuda(), torch.tensor([1]).cuda(), []
        for point in range(1, 400, 3):
            kept.append(torch.empty(12 << 20, dtype=torch.uint8, device="cuda")[:1].fill_(7))
            is_interrupted(lambda: table[ids], point)
        try:
            table[ids + 8].tolist()
        except RuntimeError:
            print({tensor.item() for tensor in saferepr.recover(kept)})
    """
    assert interrupting(programs, "Ctrl-C", source) == "{7}\n"


@pytest.mark.parametrize("handler", ["a function", "Ctrl-C"])
def test_an_interrupted_rescue_gives_the_right_bytes_next_time(programs, handler):
    source = """
        saferepr.install(save=False)
        first, second = torch.tensor([3]).cuda(), torch.tensor([5]).cuda()
        try:
            first[second].tolist()
        except RuntimeError:
            saferepr.source(first)
        points, seen = 1, set()
        while is_interrupted(lambda: repr(first), points):
            points += 4
            seen.add(repr(second)[-3:])
        print(points > 50, seen)
    """
    assert interrupting(programs, handler, source) == "True {'[5]'}\n"


def test_real_alarms_in_a_decoding_loop_all_arrive(programs):
    script = programs.write("""
        import random, signal
        embed, head = nn.Embedding(100, 8).cuda(), nn.Linear(8, 100).cuda()
        def on_alarm(*_):
            global raised
            raised += 1
            raise TimeoutError
        signal.signal(signal.SIGALRM, on_alarm)
        token, raised, caught = torch.tensor([1]).cuda(), 0, 0
        torch.multinomial(head(embed(token)).softmax(-1), 1)
        random.seed(0)
        for attempt in range(200):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0005, 0.003))
                while raised == attempt:
                    torch.multinomial(head(embed(token)).softmax(-1), 1)
            except TimeoutError:
                caught += 1
        print(caught)
        embed(token + 100)
    """)
    assert programs.run(script).out == "200\n"
    assert programs.diagnosis()["value"] == 101


def test_an_exception_that_another_thread_sends_arrives(programs):
    script = programs.write("""
        import ctypes, sys, threading
        class Timeout(Exception):
            pass
        send = ctypes.pythonapi.PyThreadState_SetAsyncExc
        main, table, caught = threading.get_ident(), torch.tensor([0]).cuda(), 0
        table[table]
        for attempt in range(30):
            sender = threading.Timer(0.002, send, (ctypes.c_ulong(main), ctypes.py_object(Timeout)))
            try:
                sender.start()
                while sender.is_alive():
                    table[table]
                table[table]
            except Timeout:
                caught += 1
        print(caught)
    """)
    assert programs.run(script).out == "30\n"
