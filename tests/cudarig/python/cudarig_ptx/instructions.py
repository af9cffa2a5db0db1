"""What each instruction does to the active threads. `HANDLERS` at the end lists them."""

import ctypes

import numpy as np

from cudarig_ptx.parsing import TYPES, registers_in
from cudarig_ptx.threads import MEMORY, WARP, Fault

ASSERT, LAUNCH_FAILURE = 710, 719
UNSUPPORTED = {"bf16", "bf16x2", "f16x2", "local", "trans"}

ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a.astype(float) * b + c,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "min": np.fmin,
    "max": np.fmax,
    "neg": np.negative,
    "abs": np.abs,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "popc": lambda a: np.unpackbits(a[:, None].view(np.uint8), 1).sum(1),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: a**-0.5,
    "rcp": lambda a: 1 / a,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "cvta": lambda address: address,
    "exch": lambda old, new: new,
}
COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def execute(threads, instruction):
    if UNSUPPORTED & set(instruction.modifiers) or instruction.verb not in HANDLERS:
        raise NotImplementedError(str(instruction))
    HANDLERS[instruction.verb](threads, instruction, *instruction.operands)


def compute(threads, op, result, *operands):
    values = ARITHMETIC[op.verb](*(threads.get(each, op.type) for each in operands))
    if op.verb == "fma" and "rm" in op.modifiers:  # The exp of libdevice depends on this rounding.
        nearest = values.astype(op.type)
        values = np.where(nearest > values, np.nextafter(nearest, op.type.type(-np.inf)), nearest)
    threads.put(result, values, op.type)


def multiply(threads, op, result, left, right, addend="0"):
    if not {"wide", "hi"} & set(op.modifiers):
        return compute(threads, op, *op.operands)
    product = threads.get(left, op.type).astype(object) * threads.get(right, op.type).astype(object)
    dtype = op.type if "hi" in op.modifiers else np.dtype(f"{op.type.kind}{2 * op.type.itemsize}")
    product = product >> 8 * dtype.itemsize if "hi" in op.modifiers else product
    threads.put(result, product.astype(dtype) + threads.get(addend, dtype), dtype)


def shift(threads, op, result, operand, by):
    move = np.left_shift if op.verb == "shl" else np.right_shift
    places = threads.get(by, TYPES["u32"]).astype(op.type)
    threads.put(result, move(threads.get(operand, op.type), places), op.type)


def extract_bits(threads, op, result, operand, start, length):
    spare, number = 8 * op.type.itemsize - int(length), op.type.type
    at_the_top = threads.get(operand, op.type) << number(spare - int(start))
    threads.put(result, at_the_top >> number(spare), op.type)


def compare(threads, op, result, left, right):
    a, b, test = threads.get(left, op.type), threads.get(right, op.type), op.modifiers[0]
    has_nan = (a != a) | (b != b)
    if test in ("nan", "num"):
        holds = has_nan == (test == "nan")
    else:
        holds = np.where(has_nan, test.endswith("u"), COMPARISONS[test[:2]](a, b))
    threads.put(result, holds, TYPES["pred"])


def select(threads, op, result, if_true, if_false, condition):
    choices = threads.get(if_true, op.type), threads.get(if_false, op.type)
    threads.put(result, np.where(threads.get(condition, TYPES["pred"]), *choices), op.type)


def convert(threads, op, result, operand):
    values = threads.get(operand, op.type)
    for rounding in ROUNDINGS.keys() & op.modifiers:
        values = ROUNDINGS[rounding](values)
    values = np.nan_to_num(values).clip(0, 1) if "sat" in op.modifiers else values
    threads.put(result, values, op.types[0])


def move(threads, op, result, operand):
    """It also packs a vector into one register, and unpacks it."""
    results, operands = registers_in(result), registers_in(operand)
    if len(results) == len(operands):
        return threads.put(result, threads.get(operand, op.type), op.type)
    before, after = (np.dtype(f"u{op.type.itemsize // len(side)}") for side in (operands, results))
    packed = np.stack([threads.get(each, before) for each in operands], 1)
    for name, values in zip(results, packed.view(after).T, strict=True):
        threads.put(name, values, after)


def load(threads, op, result, address):
    results = registers_in(result)
    loaded = MEMORY[threads.cells(address, op.modifiers, op.type.itemsize * len(results))]
    for name, values in zip(results, loaded.view(op.type).T, strict=True):
        threads.put(name, values, op.type)


def load_matrices(threads, op, result, address):
    """The thread 8n + r points at row r of matrix n."""
    rows, lanes = threads.cells(address, op.modifiers, 4), threads.active % WARP
    warp_starts = np.arange(len(lanes)) - lanes
    for n, name in enumerate(registers_in(result)):
        cells = rows[warp_starts + 8 * n + lanes // 4] + 4 * (lanes % 4)[:, None]
        threads.put(name, MEMORY[cells].view(np.uint32)[:, 0], TYPES["b32"])


def store(threads, op, address, operand):
    if "param" in op.modifiers:
        name = address.strip("[]").removesuffix("+0")
        threads.call_arguments[name] = int(threads.get(operand, op.type)[0])
        return
    data = np.stack([threads.get(each, op.type) for each in registers_in(operand)], 1)
    MEMORY[threads.cells(address, op.modifiers, data[0].nbytes)] = data.view(np.uint8)


def update_atomically(threads, op, result, address, operand):
    combine = next(ARITHMETIC[modifier] for modifier in op.modifiers if modifier in ARITHMETIC)
    places, old = threads.cells(address, op.modifiers, op.type.itemsize), []
    for cells, value in zip(places, threads.get(operand, op.type), strict=True):
        old.append(MEMORY[cells].view(op.type)[0])
        MEMORY[cells] = np.array([combine(old[-1], value)], op.type).view(np.uint8)
    threads.put(result, old, op.type)


def shuffle(threads, op, result, operand, distance, *masks):
    if "|" in result:
        raise NotImplementedError(f"{op} with a predicate")
    own, by = threads.active % WARP, threads.get(distance, TYPES["s32"]) % WARP
    other = {"bfly": own ^ by, "idx": by, "up": own - by, "down": own + by}[op.modifiers[1]]
    other = np.where((other < 0) | (other >= WARP), own, other)
    threads.put(result, threads.register(operand)[threads.active - own + other], op.type)


def jump(threads, op, label=None):
    threads.counters[threads.active] = threads.kernel.labels[label] if label else -1


def trap(threads, op):
    raise Fault(LAUNCH_FAILURE, "")


def call(threads, op, function, *names):
    if function != "__assertfail":
        raise NotImplementedError(f"a call of {function}")
    condition, file, line, caller, _ = (threads.call_arguments[name] for name in names)
    condition, file, caller = (
        ctypes.string_at(text).decode() for text in (condition, file, caller)
    )
    block, thread = (
        ",".join(str(threads.register(f"%{name}.{axis}")[threads.active[0]]) for axis in "xyz")
        for name in ("ctaid", "tid")
    )
    where = f"{file}:{line}: {caller}: block: [{block}], thread: [{thread}]"
    raise Fault(ASSERT, f"{where} Assertion `{condition}` failed.")


def do_nothing(threads, op, *operands):
    """The order in which threads take their steps already keeps barriers and fences."""


HANDLERS = {
    **dict.fromkeys(ARITHMETIC, compute),
    **dict.fromkeys(("mul", "mad"), multiply),
    **dict.fromkeys(("shl", "shr"), shift),
    **dict.fromkeys(("bra", "ret", "exit"), jump),
    **dict.fromkeys(("bar", "barrier", "membar", "fence"), do_nothing),
    "bfe": extract_bits,
    "setp": compare,
    "selp": select,
    "cvt": convert,
    "mov": move,
    "ld": load,
    "ldmatrix": load_matrices,
    "st": store,
    "atom": update_atomically,
    "shfl": shuffle,
    "trap": trap,
    "call": call,
}
