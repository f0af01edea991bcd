"""SIMD intrinsics for numba, as portable LLVM IR. Each docstring starts with the call signature.

LLVM lowers them to AVX-512, AVX2 or NEON. All are integer operations, so results are identical on
every CPU. Memory is accessed by raw pointers, which take one register and have no bounds checks.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

WORD_BITS = 64
TILE_WORDS = 8
TILE_BITS = TILE_WORDS * WORD_BITS
ALL_WORDS = 0xFF  # a mask with a bit for each word of a tile

Pointer = Any
Tile = Any

_I1, _I8, _I32, _I64 = map(ir.IntType, (1, 8, 32, 64))
_BYTE_VECTOR, _WORD_VECTOR = ir.VectorType(_I8, WORD_BITS), ir.VectorType(_I64, TILE_WORDS)


class _TileType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("Tile")


@register_model(_TileType)
class _TileModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _WORD_VECTOR)


_TILE = _TileType()


class _Emitter:
    """An LLVM IR builder for one intrinsic call. `position` is the index of an argument."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.ir, self.types, self.values = context, builder, signature.args, values

    def read_int(self, position: int) -> Any:
        return self.context.cast(self.ir, self.values[position], self.types[position], types.int64)

    def read_mask(self, position: int) -> Any:
        """Reinterpret a word argument as a vector of 64 i1 predicates."""
        return self.ir.bitcast(self.read_int(position), ir.VectorType(_I1, WORD_BITS))

    def load(self, position: int, n_lanes: int = WORD_BITS) -> Any:
        """Emit an unaligned vector load from a pointer argument."""
        vector_type = ir.VectorType(ir.IntType(self.types[position].dtype.bitwidth), n_lanes)
        address = self.ir.bitcast(self.values[position], vector_type.as_pointer())
        return self.ir.load(address, align=1, typ=vector_type)

    def store(self, vector: Any) -> None:
        """Emit an unaligned vector store to the pointer that is argument 0."""
        self.ir.store(vector, self.ir.bitcast(self.values[0], vector.type.as_pointer()), align=1)

    def broadcast(self, scalar: Any, vector_type: Any) -> Any:
        element = self.ir.trunc(scalar, vector_type.element)
        vector = self.ir.insert_element(vector_type(None), element, _I32(0))
        return self.ir.shuffle_vector(vector, vector, ir.VectorType(_I32, vector_type.count)(None))

    def broadcast_argument(self, position: int, vector_type: Any) -> Any:
        return self.broadcast(self.read_int(position), vector_type)

    def mask_lanes(self, position: int, vector: Any) -> Any:
        """Zero the lanes of `vector` whose bit is clear in a word argument."""
        return self.ir.select(self.read_mask(position), vector, vector.type(None))

    def call(self, name: str, *arguments: Any, return_type: Any = None) -> Any:
        """Call the LLVM intrinsic `llvm.<name>`, overloaded on its first argument's type."""
        operand = arguments[0].type
        is_vector = isinstance(operand, ir.VectorType)
        symbol = f"llvm.{name}.{f'v{operand.count}{operand.element}' if is_vector else operand}"
        signature = ir.FunctionType(return_type or operand, [value.type for value in arguments])
        function = cgutils.get_or_insert_function(self.ir.module, signature, symbol)
        return self.ir.call(function, arguments)

    def compare(self, predicate: str, left: Any, right: Any) -> Any:
        """Compare two vectors as signed integers, and pack the results into a word."""
        flags = self.ir.icmp_signed(predicate, left, right)
        return self.ir.zext(self.ir.bitcast(flags, ir.IntType(flags.type.count)), _I64)

    def store_states(self, old_states: Any, new_states: Any) -> Any:
        """Store 64 automaton states. Return a tile of the top bytes of `old ^ new`."""
        self.store(new_states)
        changes = self.ir.xor(old_states, new_states)
        if changes.type.element != _I8:
            high_bytes = self.ir.lshr(changes, self.broadcast(_I64(8), changes.type))
            changes = self.ir.trunc(high_bytes, _BYTE_VECTOR)
        return self.ir.bitcast(changes, _WORD_VECTOR)

    def add_to_states(self, states: Any, steps: Any, position: int) -> Any:
        """Store `states + steps`, clamped to the arguments at `position` and `position + 1`."""
        low, high = (self.broadcast_argument(position + k, states.type) for k in (0, 1))
        sums = self.call("sadd.sat", states, steps)
        return self.store_states(states, self.call("smin", self.call("smax", sums, low), high))


def _as_intrinsic(return_type: Any) -> Callable[[Callable[[_Emitter], Any]], Any]:
    """Turn a function that emits LLVM IR into a variadic intrinsic that kernels can call.

    A `return_type` of None stands for a pointer to the element type of the first argument.
    """

    def wrap(emit_ir: Callable[[_Emitter], Any]) -> Any:
        def infer_signature(typing_context: Any, *argument_types: Any) -> Any:
            star_args = types.StarArgTuple.from_types(argument_types)
            result_type = return_type or types.CPointer(star_args[0].dtype)

            def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                arguments = cgutils.unpack_tuple(builder, values[0])
                value = emit_ir(_Emitter(context, builder, result_type(*star_args), arguments))
                return context.get_dummy_value() if value is None else value

            return result_type(star_args), generate_code

        infer_signature.__name__, infer_signature.__doc__ = emit_ir.__name__, emit_ir.__doc__
        return intrinsic(infer_signature)

    return wrap


@_as_intrinsic(None)
def locate(emit: _Emitter) -> Any:
    """(array, *leading indices) or (pointer, offset): return a pointer to that element."""
    # Loops over pointers are vectorized by hand. Unrolling them would only cost compile time.
    emit.ir.function.attributes.add("optsize")
    base_type, indices = emit.types[0], [emit.read_int(k) for k in range(1, len(emit.types))]
    if isinstance(base_type, types.CPointer):
        return emit.ir.gep(emit.values[0], indices)
    if base_type.layout != "C":
        raise TypeError(f"locate requires a C-contiguous array, got layout {base_type.layout}")
    array = emit.context.make_array(base_type)(emit.context, emit.ir, emit.values[0])
    indices += [_I64(0)] * (base_type.ndim - len(indices))
    return cgutils.get_item_pointer(emit.context, emit.ir, base_type, array, indices)


@_as_intrinsic(types.none)
def prefetch(emit: _Emitter) -> None:
    """(pointer): prefetch its cache line into L2. An invalid address does not fault."""
    address = emit.ir.bitcast(emit.values[0], _I8.as_pointer())
    signature = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(emit.ir.module, signature, "llvm.prefetch.p0")
    emit.ir.call(function, [address, _I32(0), _I32(2), _I32(1)])


@_as_intrinsic(types.int64)
def count_ones(emit: _Emitter) -> Any:
    """(word): return its population count."""
    return emit.call("ctpop", emit.read_int(0))


@_as_intrinsic(types.int64)
def find_lowest_bit(emit: _Emitter) -> Any:
    """(word): return the index of its lowest set bit, or 64 if it is zero."""
    return emit.call("cttz", emit.read_int(0), _I1(0))


@_as_intrinsic(types.int64)
def clear_lowest_bit(emit: _Emitter) -> Any:
    """(word): return it with its lowest set bit cleared."""
    return emit.ir.and_(emit.read_int(0), emit.ir.sub(emit.read_int(0), _I64(1)))


@_as_intrinsic(types.int64)
def shift_right(emit: _Emitter) -> Any:
    """(word, n_bits): logical shift, which fills with zeros, unlike `>>` on a signed word."""
    return emit.ir.lshr(emit.read_int(0), emit.read_int(1))


@_as_intrinsic(types.int64)
def multiply_add(emit: _Emitter) -> Any:
    """(a, b, c): return a * b + c modulo 2**64. numba's own operators assume no overflow."""
    return emit.ir.add(emit.ir.mul(emit.read_int(0), emit.read_int(1)), emit.read_int(2))


@_as_intrinsic(types.int64)
def fold_product(emit: _Emitter) -> Any:
    """(a, b): return the XOR of the two halves of their 128-bit product."""
    i128 = ir.IntType(128)
    product = emit.ir.mul(*(emit.ir.zext(emit.read_int(k), i128) for k in (0, 1)))
    return emit.ir.trunc(emit.ir.xor(product, emit.ir.lshr(product, i128(64))), _I64)


@_as_intrinsic(_TILE)
def load_tile(emit: _Emitter) -> Any:
    """(pointer): load 512 bits of any integer type."""
    return emit.ir.bitcast(emit.load(0, TILE_BITS // emit.types[0].dtype.bitwidth), _WORD_VECTOR)


@_as_intrinsic(types.none)
def store_tile(emit: _Emitter) -> None:
    """(pointer, tile): store its eight words."""
    emit.store(emit.values[1])


@_as_intrinsic(_TILE)
def broadcast(emit: _Emitter) -> Any:
    """(word): return a tile of eight copies."""
    return emit.broadcast_argument(0, _WORD_VECTOR)


@_as_intrinsic(types.int64)
def mask_zero_words(emit: _Emitter) -> Any:
    """(tile): return an 8-bit mask of the words that are zero."""
    return emit.compare("==", emit.values[0], _WORD_VECTOR(None))


@_as_intrinsic(types.int64)
def extract_signs(emit: _Emitter) -> Any:
    """(tile): return a word of the sign bits of its 64 bytes, like x86's movemask."""
    return emit.compare("<", emit.ir.bitcast(emit.values[0], _BYTE_VECTOR), _BYTE_VECTOR(None))


def _register_tile_operator(python_operator: Any, instruction: str) -> None:
    """Overload a binary Python operator on two tiles as the LLVM builder's `instruction`."""
    apply = _as_intrinsic(_TILE)(lambda emit: getattr(emit.ir, instruction)(*emit.values))

    @overload(python_operator, jit_options={"forceinline": True})
    def resolve(left, right):  # type: ignore[no-untyped-def]  # numba compares the signatures
        return (lambda left, right: apply(left, right)) if left == right == _TILE else None


_register_tile_operator(operator.and_, "and_")
_register_tile_operator(operator.or_, "or_")
_register_tile_operator(operator.xor, "xor")
_register_tile_operator(operator.lshift, "shl")
_register_tile_operator(operator.rshift, "lshr")


@_as_intrinsic(types.int64)
def mask_below(emit: _Emitter) -> Any:
    """(values, bound): return a mask of those of 64 values that are less than `bound`."""
    values = emit.load(0)
    return emit.compare("<", values, emit.broadcast_argument(1, values.type))


@_as_intrinsic(types.none)
def add_masked(emit: _Emitter) -> None:
    """(values, mask, amount): add `amount` to those of 64 values whose bit is set in `mask`."""
    values = emit.load(0)
    emit.store(emit.ir.add(values, emit.mask_lanes(1, emit.broadcast_argument(2, values.type))))


@_as_intrinsic(types.int64)
def sum_masked(emit: _Emitter) -> Any:
    """(values, mask): return the sum of those of 64 values whose bit is set in `mask`."""
    terms = emit.mask_lanes(1, emit.load(0))
    return emit.ir.sext(emit.call("vector.reduce.add", terms, return_type=terms.type.element), _I64)


@_as_intrinsic(types.none)
def fill_lanes(emit: _Emitter) -> None:
    """(lanes, value): set 64 lanes to `value`."""
    emit.store(emit.broadcast_argument(1, emit.load(0).type))


@_as_intrinsic(types.none)
def subtract_planes(emit: _Emitter) -> None:
    """(lanes, unit, *planes): subtract bit-sliced counts from 64 unsigned lanes, saturating at 0.

    A lane loses `unit << k` if its bit is set in the word `planes[k]`.
    """
    lanes = emit.load(0)
    total = lanes.type(None)
    for position in range(2, len(emit.values)):
        amount = emit.broadcast(emit.ir.shl(emit.read_int(1), _I64(position - 2)), lanes.type)
        total = emit.ir.add(total, emit.mask_lanes(position, amount))
    emit.store(emit.call("usub.sat", lanes, total))


@_as_intrinsic(types.none)
def add_scaled(emit: _Emitter) -> None:
    """(sums, lanes, weight): add 64 unsigned lanes, multiplied by `weight`, to `sums`."""
    sums = emit.load(0)
    lanes = emit.ir.zext(emit.load(1), sums.type)
    emit.store(emit.ir.add(sums, emit.ir.mul(lanes, emit.broadcast_argument(2, sums.type))))


# The next four update 64 automata, and return a tile whose sign bits mark those that flipped
# between exclude and include. They keep their logic in bytes: without AVX-512, an AND of two
# predicate vectors is five times slower.
@_as_intrinsic(_TILE)
def apply_type_ib(emit: _Emitter) -> Any:
    """(states, draws, min_state, mask): add draws of 0 or -1 to the states set in `mask`."""
    states, draws = emit.load(0), emit.mask_lanes(3, emit.load(1))
    new_states = emit.ir.add(states, emit.ir.sext(draws, states.type))
    is_above_min = emit.ir.icmp_signed("!=", states, emit.broadcast_argument(2, states.type))
    return emit.store_states(states, emit.ir.select(is_above_min, new_states, states))


@_as_intrinsic(_TILE)
def apply_type_ia(emit: _Emitter) -> Any:
    """(states, draws, literals, boost_up, boost_down, min_state, max_state, mask)

    Increment a true literal's state unless its draw is -1, and decrement a false literal's if it
    is. `boost_up` and `boost_down` (0 or 1) ignore the draw. Only states set in `mask` change.
    """
    states, draws, is_true = emit.load(0), emit.load(1), emit.read_mask(2)
    boost_up, boost_down = (
        emit.broadcast(emit.ir.neg(emit.read_int(k)), draws.type) for k in (3, 4)
    )
    minus_one = emit.broadcast(_I64(-1), draws.type)
    increments = emit.ir.sub(emit.ir.and_(draws, emit.ir.not_(boost_up)), minus_one)
    steps = emit.ir.select(is_true, increments, emit.ir.or_(draws, boost_down))
    return emit.add_to_states(states, emit.ir.sext(emit.mask_lanes(7, steps), states.type), 5)


@_as_intrinsic(_TILE)
def apply_fuzzy_type_ia(emit: _Emitter) -> Any:
    """(states, literals, increment, min_state, max_state)

    Add `increment` (0 or 1) to a true literal's state, and decrement an excluded false literal's.
    """
    states = emit.load(0)
    increments = emit.broadcast_argument(2, states.type)
    decrements = emit.ir.sext(emit.ir.icmp_signed("<", states, states.type(None)), states.type)
    return emit.add_to_states(states, emit.ir.select(emit.read_mask(1), increments, decrements), 3)


@_as_intrinsic(_TILE)
def apply_type_ii(emit: _Emitter) -> Any:
    """(states, mask): increment the excluded states whose bit is set in `mask`."""
    states = emit.load(0)
    new_states = emit.call("ssub.sat", states, emit.ir.sext(emit.read_mask(1), states.type))
    upper_bounds = emit.call("smax", states, states.type(None))
    return emit.store_states(states, emit.call("smin", new_states, upper_bounds))
