"""A worker that speaks proto/frames.h itself, so it can misbehave at a chosen step."""

import os
import socket
import struct
from pathlib import Path

JOIN, ABORT, ASSIGNMENT, CONTRIBUTION, GATHERED, PEER_LOST, STALLED, DISMISSAL, NOTICE = range(9)
RANK = int(os.environ.get("HOROVOD_RANK", 0))
_FRAMES = (Path(__file__).parents[3] / "proto/frames.h").read_text()
VERSION = int(_FRAMES.partition("kVersion = ")[2].partition(";")[0])


class Aborted(Exception):
    pass


class Dismissed(Exception):
    pass


def encode(value):
    if isinstance(value, bytes):
        return encode(len(value)) + value
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + encode(value >> 7)


class Connection:
    def __init__(self):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(60)
        self.socket.connect("\0" + os.environ["HVDRUN_AGENT"])
        self.file = self.socket.makefile("rb")

    def send(self, *fields):
        body = b"".join(map(encode, fields))
        self.socket.sendall(struct.pack("<I", len(body)) + body)

    def number(self):
        byte = self.file.read(1)[0]
        return byte if byte < 128 else byte & 127 | self.number() << 7

    def text(self):
        return self.file.read(self.number())

    def many(self, read):
        return [read() for _ in range(self.number())]

    def receive(self, wanted=None):
        self.file.read(4)
        kind = self.number()
        if kind == ABORT:
            raise Aborted(self.text().decode())
        if kind == DISMISSAL:
            raise Dismissed(self.text().decode())
        assert kind == wanted

    def join(self, version=VERSION, commit=0, intact=False):
        self.send(JOIN, version, os.environ["HVDRUN_WORKER"].encode(), commit, intact)
        self.receive(ASSIGNMENT)
        self.generation, self.secret = self.number(), self.text()
        self.ranks = [self.number() for _ in range(5)]
        self.host_names, self.host_of_rank = self.many(self.text), self.many(self.number)
        self.interfaces, self.ports = self.many(self.text), (self.number(), self.number())
        self.elastic, self.synchronise, self.commit = (self.number() for _ in range(3))
        return self

    def exchange(self, data):
        self.send(CONTRIBUTION, data)
        self.receive(GATHERED)
        return self.many(self.text)

    def await_notice(self):
        self.receive(NOTICE)
        return self.number() != 0

    def close(self):
        self.file.close()
        self.socket.close()
