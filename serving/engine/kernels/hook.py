"""The eval callback that intercepts graph nodes. llama.cpp passes it every node before computing any.

Consecutive intercepted nodes are linked into a subgraph. The first becomes a custom op that computes them all, and
the others become no-ops.
"""

from collections.abc import Iterable
from functools import partial

from serving.engine.kernels import attention, get_rows, ir, matmul, rope, rowwise
from serving.engine.kernels.formats import Format
from serving.engine.kernels.ggml import FLAG_COMPUTE, SAVED_PARAM_COUNT, Node, get_op_id
from serving.engine.kernels.ir import I8, I32, PTR, VOID, Struct, Value, if_then
from serving.engine.kernels.isa import InstructionSet
from serving.engine.kernels.work_stealing import Kernel, SharedState, Worker, compute_subgraph

SYMBOL_NAME = "hook"
_NO_OPS = ("NONE", "RESHAPE", "VIEW", "PERMUTE", "TRANSPOSE")


def generate_ir(isa: InstructionSet, formats: Iterable[Format]) -> str:
    """Return the LLVM IR of the hook and all kernels for `isa` and `formats`."""
    kernels = [kernel for fmt in formats for kernel in (matmul.make_kernel(isa, fmt), get_rows.make_kernel(fmt))]
    kernels += [attention.make_kernel(isa), rope.KERNEL, *rowwise.KERNELS]
    return ir.build_module(lambda: ir.define_function(SYMBOL_NAME, I8, [PTR, I8, PTR], partial(_emit_hook, kernels)))


def _emit_hook(kernels: list[Kernel], node_address: Value, _: Value, shared_address: Value) -> None:
    """Emit the callback. It always returns false, since true makes llama.cpp pause after the node to report it."""
    node, shared = Node(node_address), Struct(SharedState, shared_address)
    has_work = ir.all_of(*(node["op"].ne(get_op_id(name)) for name in _NO_OPS), (node["flags"] & FLAG_COMPUTE).ne(0))
    with if_then(ir.all_of(has_work, node.nrows * node.ne[0] > 0, shared["enabled"].ne(0))):
        for kernel in kernels:
            has_sources = (node["src", index].ne(0) for index in range(kernel.source_count))
            matches_op = ir.all_of(node["op"].eq(get_op_id(kernel.op_name)), *has_sources)
            with if_then(matches_op), if_then(kernel.can_compute(node, shared)):
                _intercept_node(kernel, node, shared)
                ir.emit_return(0)
        shared["tail"] = 0
    ir.emit_return(0)


def _intercept_node(kernel: Kernel, node: Node, shared: Struct) -> None:
    def compute_node(node_address: Value, worker_address: Value) -> None:
        kernel.compute(Node(node_address), Worker(worker_address))

    params = node.get_address("op_params")
    node.metadata.get_address("op_params").store(params.load(ir.Vector(I32, SAVED_PARAM_COUNT)))
    node.metadata["kernel"] = ir.define_function(kernel.name, VOID, [PTR, PTR], compute_node)
    node.metadata["next"] = node.metadata["next_weights"] = node.metadata["reuse_cache"] = 0
    if kernel.plan:
        kernel.plan(node, shared)
    with if_then(shared["tail"].ne(0)):
        node["op"] = get_op_id("NONE")
        Node(shared["tail"]).metadata["next"] = node.address
    with if_then(shared["tail"].eq(0)):
        node["op"] = get_op_id("CUSTOM")  # its parameters are a function pointer, a thread count and user data
        params.store(ir.define_function("compute_subgraph", VOID, [PTR, I32, I32, PTR], compute_subgraph))
        (params + 8).store(ir.as_value(-1, I32))
        (params + 16).store(shared.address)
    shared["tail"] = node.address
    shared["intercepted_count"] += 1
