"""One plain TCP stream. The receiver prints its bytes per second.

Usage: tcp_stream.py RECEIVER_ADDRESS receive
       tcp_stream.py RECEIVER_ADDRESS send BYTES
"""

import socket
import sys
import time

PORT = 5201
BLOCK = 1 << 20


def receive(address: str) -> None:
    with socket.create_server((address, PORT)) as listener:
        print("listening", flush=True)
        with listener.accept()[0] as connection:
            buffer = bytearray(BLOCK)
            # Slow start is over by the end of the first block.
            connection.recv_into(buffer, BLOCK, socket.MSG_WAITALL)
            begin, total = time.perf_counter(), 0
            while count := connection.recv_into(buffer):
                total += count
            print(total / (time.perf_counter() - begin))


def send(address: str, total: int) -> None:
    block = bytes(BLOCK)
    with socket.create_connection((address, PORT)) as connection:
        for _ in range(total // BLOCK):
            connection.sendall(block)


if __name__ == "__main__":
    if sys.argv[2] == "receive":
        receive(sys.argv[1])
    else:
        send(sys.argv[1], int(sys.argv[3]))
