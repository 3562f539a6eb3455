"""The parallel loop of CPU kernels."""

import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from trajops._runtime.cpu.target import INT32, INT64, call_llvm

_ADDRESS = cgutils.voidptr_t
_WORKER = ir.FunctionType(ir.VoidType(), [INT64, INT64, _ADDRESS])
_LAUNCHER = ir.FunctionType(INT32, [INT64, INT64, INT64, _WORKER.as_pointer(), _ADDRESS])
_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
_SPINS_BEFORE_YIELDING = 20_000  # About ten microseconds.

# What the threads of a loop share.
_UPCOMING, _FINISHED, _RAISED, _COUNT, _WIDTH, _CANCELLED, _ARGUMENTS = range(7)


@intrinsic
def parallel_for(typing: Any, threads: Any, task: Any, count: Any, arguments: Any) -> Any:
    """Call `task(index, worker, *arguments)` for each index below `count`, and wait for all.

    `threads` comes from `threads_for`, and `task` is a `routine` that returns nothing. Each thread takes the
    next index as it falls free, so put long tasks first. `worker`, below `threads.size`, is unique
    among the tasks that run at one time: use it to pick scratch memory. A launch takes microseconds.
    If a task raises, so does this call.
    """
    launch = _launcher(typing, threads, task, arguments)

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return launch(context, builder, threads=values[0], count=values[2], width=values[2], packed=values[3])

    return types.none(threads, task, types.int64, arguments), build


@intrinsic
def parallel_stages(typing: Any, threads: Any, task: Any, stages: Any, width: Any, arguments: Any) -> Any:
    """`parallel_for` over `stages` runs of `width` tasks, each of which waits for the run before it.

    A launch for each stage would wait for every thread, even one that has lost its core to another process.
    Here a thread waits only for tasks under way, and soon offers its own core to them.
    """
    launch = _launcher(typing, threads, task, arguments)

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        count = builder.mul(values[2], values[3])
        return launch(context, builder, threads=values[0], count=count, width=values[3], packed=values[4])

    return types.none(threads, task, types.int64, types.int64, arguments), build


@intrinsic
def publish(typing: Any, counter: Any, value: Any) -> Any:
    """Set an int64 span's first element. A task that sees it in `wait_for` sees all that came before."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store_atomic(values[1], builder.extract_value(values[0], 0), "release", 8)
        return context.get_dummy_value()

    return types.none(counter, types.int64), build


@intrinsic
def wait_for(typing: Any, counter: Any, value: Any) -> Any:
    """Wait until `publish` has set at least `value`. Wait only for a lower index, whose task has begun."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _wait_until(builder, builder.extract_value(values[0], 0), values[1])
        return context.get_dummy_value()

    return types.none(counter, types.int64), build


def _launcher(typing: Any, threads_type: Any, task: Any, arguments: Any) -> Any:
    task_signature = typing.resolve_function_type(task, (types.int64, types.int64, *arguments), {})

    def launch(context: Any, builder: Any, *, threads: Any, count: Any, width: Any, packed: Any) -> Any:
        threads = dict(zip(threads_type.fields, cgutils.unpack_tuple(builder, threads), strict=True))
        fields = [INT64(0), INT64(0), INT64(0), count, width, threads["cancelled"], packed]
        shared = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, fields))
        compiled = task.dispatcher.overloads[task_signature.args]
        context.add_linking_libs([compiled.library])
        worker = _define_worker(context, builder.module, compiled, shared.type, arguments)

        started = builder.select(builder.icmp_signed("<", width, threads["size"]), width, threads["size"])
        address = builder.bitcast(shared, _ADDRESS)
        with builder.if_else(builder.icmp_signed(">", started, INT64(1))) as (several, one):
            with several:
                launcher = builder.inttoptr(threads["launcher"], _LAUNCHER.as_pointer())
                builder.call(launcher, [INT64(0), started, INT64(1), worker, address])
            with one:
                builder.call(worker, [INT64(0), INT64(1), address])
        raised = builder.load(cgutils.gep_inbounds(builder, shared, 0, _RAISED))
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, raised)):
            message = f"a task of {compiled.fndesc.qualname} raised an exception"
            context.call_conv.return_user_exc(builder, RuntimeError, (message,))
        return context.get_dummy_value()

    return launch


def _define_worker(context: Any, module: Any, compiled: Any, shared_type: Any, arguments: Any) -> Any:
    """The C function that each thread runs: it takes indices until none is left."""
    worker = ir.Function(module, _WORKER, module.get_unique_name("trajops_worker"))
    worker.linkage = "internal"
    worker.attributes.add("noinline")
    entry, take, run, done = (worker.append_basic_block(name) for name in ("entry", "take", "run", "done"))
    builder = ir.IRBuilder(entry)
    shared = builder.bitcast(worker.args[2], shared_type)
    field = [cgutils.gep_inbounds(builder, shared, 0, i) for i in range(_ARGUMENTS + 1)]
    count, width, cancelled = (builder.load(field[i]) for i in (_COUNT, _WIDTH, _CANCELLED))
    builder.branch(take)

    builder.position_at_end(take)
    with builder.if_then(cgutils.is_not_null(builder, cancelled)):
        flag = builder.load_atomic(builder.inttoptr(cancelled, INT64.as_pointer()), "monotonic", 8)
        with builder.if_then(cgutils.is_not_null(builder, flag)):
            builder.branch(done)
    index = builder.atomic_rmw("add", field[_UPCOMING], INT64(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", index, count), run, done)

    builder.position_at_end(run)
    _wait_until(builder, field[_FINISHED], builder.sub(index, builder.urem(index, width)))
    packed = cgutils.unpack_tuple(builder, builder.load(field[_ARGUMENTS]), len(arguments))
    values = [index, worker.args[0], *packed]
    status, _ = context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, values)
    with cgutils.if_unlikely(builder, status.is_error):
        builder.atomic_rmw("or", field[_RAISED], INT64(1), "monotonic")
    builder.atomic_rmw("add", field[_FINISHED], INT64(1), "release")
    builder.branch(take)

    builder.position_at_end(done)
    builder.ret_void()
    return worker


def _wait_until(builder: Any, counter: Any, target: Any) -> None:
    spins = cgutils.alloca_once_value(builder, INT64(0))
    check, wait, ready = (builder.append_basic_block(name) for name in ("check", "wait", "ready"))
    builder.branch(check)
    builder.position_at_end(check)
    builder.cbranch(builder.icmp_signed("<", builder.load_atomic(counter, "acquire", 8), target), wait, ready)
    builder.position_at_end(wait)
    builder.store(builder.add(builder.load(spins), INT64(1)), spins)
    with builder.if_then(builder.icmp_signed(">", builder.load(spins), INT64(_SPINS_BEFORE_YIELDING))):
        call_llvm(builder, _YIELD, INT32)
    builder.branch(check)
    builder.position_at_end(ready)
