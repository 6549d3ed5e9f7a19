"""A role that gets ready, has the mishap that its spec names, and then waits to be ended."""

import subprocess
import threading
import time

import numpy as np

from asyncrl.weights import bucket_server, sender
from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Connection


def break_down(*_):
    raise MemoryError("as ordered \x1b[2J \udc80")


def encoder(role):
    sender.checksum_of = break_down
    sender.WeightSender(role.key, role.spec.ip).offer(0, [np.zeros(8, np.uint8)], keep=False)


def server(role):
    address = bucket_server.BucketServer(role.key, role.spec.ip, break_down).address
    (connection := Connection(address, role.key)).send(m.FetchBucket(0, 0, 0))
    return connection


def users_code(role):
    """A thread dies, a script signals its group, and three children try to outlive the role."""
    (thread := threading.Thread(target=break_down)).start()
    thread.join()
    subprocess.run(["bash", "-c", "trap 'kill 0' EXIT"], check=False)
    escapes = [{"process_group": 0, "env": {}}, {"start_new_session": True}]
    children = [subprocess.Popen(["/bin/sleep", "600"], **escape).pid for escape in escapes]
    orphan = ["bash", "-c", "setsid sleep 600 >/dev/null & echo $!"]
    children.append(int(subprocess.run(orphan, stdout=subprocess.PIPE, check=True).stdout))
    role.heartbeat.beat()
    role.heartbeat.report("children", {"pids": children})


def main(role):
    role.heartbeat.announce_ready()
    _kept_open = globals()[role.spec.argument](role)
    time.sleep(600)
