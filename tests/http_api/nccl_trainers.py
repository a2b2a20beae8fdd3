"""The trainer's side of vLLM's and torch's NCCL groups, on a CPU.

The TCPStores are torch's own, and so are the prefixes of a process group's keys. The stand-ins are
what needs a GPU: NCCL, ProcessGroupNCCL, and vLLM's communicator and packing.
"""

import ctypes
import datetime
import functools
import pickle
import socket
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tests.harness.daemon import BUILD, TIMEOUT

HOST = "127.0.0.1"
PATIENCE = datetime.timedelta(seconds=TIMEOUT)
NCCL_TYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
NCCL_UINT8 = 1


class ncclUniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


@functools.cache
def nccl():
    library = ctypes.CDLL(str(BUILD / "tests/lib/libnccl_double.so"))
    library.ncclGetLastError.restype = ctypes.c_char_p
    return library


def new_id():
    made = ncclUniqueId()
    nccl().ncclGetUniqueId(ctypes.byref(made))
    return made


class Communicator:
    """Rank 0 on the NCCL double, which fails where the two sides' calls differ."""

    def __init__(self, unique_id, world_size):
        self._comm = ctypes.c_void_p()
        self._check(nccl().ncclCommInitRank(ctypes.byref(self._comm), world_size, unique_id, 0))

    def warm_up(self):
        self._collective(nccl().ncclAllReduce, torch.zeros(1))

    def broadcast(self, tensor):
        tensor = tensor.detach().contiguous()
        if tensor.numel():
            typed = tensor if tensor.dtype in NCCL_TYPES else as_bytes(tensor)
            self._collective(nccl().ncclBroadcast, typed)

    def abort(self):
        if self._comm:
            nccl().ncclCommAbort(self._comm)
            self._comm = ctypes.c_void_p()

    def _collective(self, call, tensor):
        """The fifth argument is the root, or the sum."""
        data, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
        kind = NCCL_TYPES.get(tensor.dtype, NCCL_UINT8)
        self._check(call(data, data, count, kind, 0, self._comm, None))

    def _check(self, result):
        if result:
            raise RuntimeError(f"NCCL error {result}: {nccl().ncclGetLastError(self._comm)}")


def as_bytes(tensor):
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def described(tensors, types_key):
    return {
        "names": list(tensors),
        types_key: [str(each.dtype).removeprefix("torch.") for each in tensors.values()],
        "shapes": [list(each.shape) for each in tensors.values()],
    }


def vllm_store(port, world_size, libuv=False):
    """Returns once the store has counted the whole world. vLLM itself uses the legacy server."""
    listening = socket.create_server((HOST, port)).detach()
    options = {"master_listen_fd": listening, "use_libuv": libuv}
    return dist.TCPStore(HOST, port, world_size, is_master=True, timeout=PATIENCE, **options)


class VllmGroup(Communicator):
    """PyNcclCommunicator on a StatelessProcessGroup."""

    def __init__(self, port, world_size, libuv=False):
        self.store = vllm_store(port, world_size, libuv)
        unique_id = new_id()
        self.store.set("broadcast_from/0/0", pickle.dumps(unique_id))
        super().__init__(unique_id, world_size)
        self.warm_up()


def pack_whole(tensors, buffer_bytes):
    """The broadcasts of vLLM 0.34 and earlier."""
    held = []
    for tensor in tensors:
        held.append(as_bytes(tensor))
        if sum(map(len, held)) > buffer_bytes:
            yield torch.cat(held)
            held = []
    if held:
        yield torch.cat(held)


def pack_split(tensors, buffer_bytes):
    """The broadcasts of vLLM 0.35 and later. Padding is what the buffer held before."""
    cells = [
        cell
        for data in map(as_bytes, tensors)
        for cell in (data, torch.full((-len(data) % 16,), 0xFF, dtype=torch.uint8))
    ]
    is_data = torch.cat([torch.full((len(cell),), i % 2 == 0) for i, cell in enumerate(cells)])
    size = buffer_bytes - buffer_bytes % 16
    for chunk, mask in zip(torch.cat(cells).split(size), is_data.split(size), strict=True):
        yield chunk[: mask.nonzero().max() + 1]


class ProcessGroupOnDouble(dist.ProcessGroup):
    """Like ProcessGroupNCCL, it publishes its id and joins only at its first collective."""

    Options = c10d.ProcessGroupNCCL.Options

    def __init__(self, store, rank, size, _options):
        super().__init__(rank, size)
        self.prefixed_store, self.communicator = store, None

    def _set_sequence_number_for_group(self):
        pass

    def _set_group_name(self, name):
        self._name = name

    def _set_group_desc(self, _):
        pass

    @property
    def group_name(self):
        return self._name

    def broadcast(self, tensors, _options):
        if self.communicator is None:
            unique_id = new_id()
            self.prefixed_store.set("0", bytes(unique_id))
            self.communicator = Communicator(unique_id, self.size())
        self.communicator.broadcast(*tensors)

    def shutdown(self):
        if self.communicator is not None:
            self.communicator.abort()


def torch_group(name, port, world_size, libuv=True):
    """A second default group, made from torch's private parts as slime, Miles and SGLang do."""
    url = f"tcp://{HOST}:{port}?use_libuv={int(libuv)}"
    store, _, _ = next(dist.rendezvous(url, 0, world_size, timeout=PATIENCE))
    with mock.patch.object(c10d, "ProcessGroupNCCL", ProcessGroupOnDouble):
        group, _ = c10d._new_process_group_helper(
            world_size, 0, [], "nccl", dist.PrefixStore(name, store), name, timeout=PATIENCE
        )
    c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(world_size)}
    return group
