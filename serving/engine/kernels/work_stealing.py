"""A work-stealing scheduler for a subgraph of consecutive nodes.

A subgraph is a sequence of parallel loops over jobs. Jobs are numbered across the subgraph, and a job may start once
the finished count covers all earlier loops, so no thread waits for a thread that has no job. Each thread starts with
its own partition of a loop, which keeps its reads sequential, and then steals from the other partitions.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_char, c_int64, c_void_p
from typing import NamedTuple

from serving.engine.kernels import ir
from serving.engine.kernels.ggml import Node
from serving.engine.kernels.ir import I32, I64, VOID, Struct, Value, Variable, as_value, for_range, if_then, while_loop

_MAX_SPINS = 2000  # before a waiting thread yields its core, in case the awaited thread is descheduled
_FLOATS_PER_JOB = 4096  # for row-wise ops
_PADDING = c_char * 120  # prevents false sharing of a counter


class SharedState(ctypes.Structure):
    _fields_ = (
        ("finished_jobs", c_int64),  # in the current subgraph
        ("_", _PADDING),
        ("finished_threads", c_int64),
        ("__", _PADDING),
        ("workers", c_void_p),
        ("activations", c_void_p),  # the quantized input of a matmul
        ("rope_cache", c_void_p),  # sines and cosines
        ("zeros", c_void_p),
        ("buffer_size", c_int64),  # bytes in each work buffer
        ("max_cells", c_int64),  # KV cells that attention's scratch buffer supports
        ("enabled", c_int64),
        ("intercepted_count", c_int64),  # nodes, cumulative
        # The most recent nodes that the hook intercepted in the current graph.
        ("tail", c_void_p),
        ("last_matmul", c_void_p),
        ("last_rope", c_void_p),
    )


class ThreadState(ctypes.Structure):
    _fields_ = (
        ("next_job", c_int64),  # all lower jobs in this thread's partitions are claimed
        ("_", _PADDING),
        ("shared", c_void_p),
        ("scratch", c_void_p),  # for attention
        ("decoded", c_void_p),  # one K-slice of decoded weights
        ("sums", c_void_p),  # a tile's partial sums between K-slices
        ("index", c_int64),
        ("thread_count", c_int64),
        ("first_job", c_int64),  # of the current loop
        ("empty_partitions", c_int64),  # how many this thread has found in the current loop
        ("unreported_jobs", c_int64),  # not yet added to `finished_jobs`
        ("claimed_start", c_int64),  # the range of the loop's jobs that are claimed but not started
        ("claimed_stop", c_int64),
        ("__", c_char * 40),
    )


class Worker(Struct):
    def __init__(self, address: Value) -> None:
        super().__init__(ThreadState, address)
        self.shared = Struct(SharedState, self["shared"])

    @contextmanager
    def parallel_for(self, job_count: Value) -> Iterator[Value]:
        """Emit a parallel loop over job indices. The body may read all writes of earlier loops."""
        job = Variable(as_value(0))

        def claim_next_job() -> Value:
            job.set(ir.call_noinline("claim_job", _claim_job, self.address, job_count, return_type=I64))
            return job.get() >= 0

        with while_loop(claim_next_job):
            yield job.get()

    @contextmanager
    def parallel_for_rows(self, row_count: Value, row_length: Value) -> Iterator[Value]:
        """Run an inexpensive body once per row of `row_length` floats, with several rows per job."""
        job_rows = ir.ceil_div(as_value(_FLOATS_PER_JOB), row_length)
        with self.parallel_for(ir.ceil_div(row_count, job_rows)) as job:
            start, stop = job * job_rows, ir.minimum((job + 1) * job_rows, row_count)
            with for_range(start, stop) as row:
                yield row

    def get_partition(self, job_count: Value, owner: Value | None = None) -> tuple[Value, Value]:
        """Return the range of jobs initially assigned to thread `owner`, by default this thread."""
        return ir.split_range(job_count, self["index"] if owner is None else owner, self["thread_count"])


class Kernel(NamedTuple):
    """An implementation of a ggml op."""

    name: str
    op_name: str
    source_count: int  # sources that must be non-null before `can_compute` is evaluated
    can_compute: Callable[[Node, Struct], Value]  # whether every field of the node is supported
    compute: Callable[[Node, Worker], None]
    plan: Callable[[Node, Struct], None] | None = None  # fills in the metadata of an intercepted node


def _get_thread_state(shared: Struct, index: Value) -> Struct:
    return Struct(ThreadState, shared["workers"] + index * ctypes.sizeof(ThreadState))


def _claim_job(address: Value, job_count: Value) -> None:
    """Return a job index, or -1 if none remains. Claim half of a partition's remainder at once, as atomics are slow."""
    worker = Worker(address)
    with if_then((claimed := worker["claimed_start"]) < worker["claimed_stop"]):
        worker["claimed_start"] = claimed + 1
        ir.emit_return(claimed)
    first_job, thread_count = worker["first_job"], worker["thread_count"]
    finished_jobs = worker.shared.get_address("finished_jobs")
    with while_loop(lambda: worker["empty_partitions"] < ir.select(job_count > thread_count, thread_count, 1)):
        owner = (worker["index"] + worker["empty_partitions"]) % thread_count
        start, stop = (first_job + bound for bound in worker.get_partition(job_count, owner))
        counter = _get_thread_state(worker.shared, owner).get_address("next_job")
        expected = ir.atomic_load(counter)
        job = ir.maximum(expected, start)
        with if_then(job < stop):
            _wait_for_counter(finished_jobs, first_job)
            claim_size = ir.maximum((stop - job) // 2, 1)
            with if_then(ir.compare_and_swap(counter, expected, job + claim_size)):
                worker["unreported_jobs"] += claim_size
                worker["claimed_start"], worker["claimed_stop"] = job - first_job + 1, job - first_job + claim_size
                ir.emit_return(job - first_job)
        with if_then(job >= stop):
            worker["empty_partitions"] += 1
            with if_then(worker["unreported_jobs"] > 0):
                ir.atomic_fetch_add(finished_jobs, worker["unreported_jobs"])
                worker["unreported_jobs"] = 0
    worker["first_job"], worker["empty_partitions"] = first_job + job_count, 0
    ir.emit_return(-1)


def _wait_for_counter(counter: Value, target: Value) -> None:
    spin_count = Variable(as_value(0))
    with while_loop(lambda: ir.atomic_load(counter) < target):
        ir.call_function("llvm.x86.sse2.pause", VOID)
        spin_count.set(spin_count.get() + 1)
        with if_then(spin_count.get() > _MAX_SPINS):
            ir.call_function("sched_yield", I32)


def compute_subgraph(head: Value, index: Value, thread_count: Value, shared_address: Value) -> None:
    """Emit the custom op that each ggml thread calls for `head`, the first node of a subgraph."""
    shared = Struct(SharedState, shared_address)
    worker = _get_thread_state(shared, index.cast(I64))
    worker["index"], worker["thread_count"], worker["first_job"] = index.cast(I64), thread_count.cast(I64), 0
    node = Variable(head)
    with while_loop(lambda: node.get().ne(0)):
        metadata = Node(node.get()).metadata
        ir.call_function(metadata["kernel"], VOID, node.get(), worker.address)
        node.set(metadata["next"])
    with if_then((ir.atomic_fetch_add(shared.get_address("finished_threads"), 1) + 1).eq(worker["thread_count"])):
        for name in ("finished_jobs", "finished_threads", "tail", "last_matmul", "last_rope"):
            shared[name] = 0
        with for_range(0, worker["thread_count"]) as thread:
            _get_thread_state(shared, thread)["next_job"] = 0
