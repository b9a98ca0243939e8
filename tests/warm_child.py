"""Start simulations from a fork that has PyTorch imported already, which saves each of them several seconds.

Tests about the child itself, its confinement and its end, do not use this.
"""

import gc
import os
import pickle
import socket
import sys
import tempfile

from gpumagic.dryrun import child, client


def install(monkeypatch):
    """Call it before anything has computed or started CUDA. The server ends with the test's process."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork() == 0:
        ours.close()
        _serve(theirs)

    def start(scratch, stderr, env):
        (their_input, to_child), (from_child, their_output) = os.pipe(), os.pipe()
        socket.send_fds(ours, [pickle.dumps((scratch, env, os.getcwd()))], [their_input, their_output, stderr.fileno()])
        os.close(their_input), os.close(their_output)
        return _Child(int(ours.recv(32)), to_child, from_child)

    monkeypatch.setattr(client, "_start_child", start)


class _Child:
    def __init__(self, pid, to_child, from_child):
        self.pid, self.stdin, self.stdout = pid, os.fdopen(to_child, "wb"), os.fdopen(from_child, "rb")

    def kill(self):
        os.kill(self.pid, 9)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stdout.close()


def _serve(connection):
    while (request := socket.recv_fds(connection, 1 << 20, 3))[0]:
        if (pid := os.fork()) == 0:
            connection.close()
            _become_child(request[1], *pickle.loads(request[0]))
        for each in request[1]:
            os.close(each)
        connection.send(str(pid).encode())
    os._exit(0)


def _become_child(streams, scratch, environment, folder):
    try:
        os.setsid()
        for number, each in enumerate(streams):
            os.dup2(each, number)
            os.close(each)
        sys.stdout, sys.stderr = (open(number, "w", closefd=False) for number in (1, 2))  # noqa: SIM115
        os.environ.update(environment)
        os.chdir(folder)
        sys.argv, sys.path[:0], tempfile.tempdir = ["-c", scratch], environment["PYTHONPATH"].split(os.pathsep), None
        gc.unfreeze()  # The child looks for every reference to the functions that it replaces.
        gc.disable()
        child.main()
    finally:
        os._exit(1)
