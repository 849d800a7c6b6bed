"""The limits past which a program is refused, and the caps past which it is optimised less."""

from collections.abc import Iterator
from contextlib import contextmanager

from tedsl.errors import LimitError

# Past one of these a program is refused with a LimitError, instead of compiling for hours.
EXPRESSION_NODES = 100_000
UNROLLED_STATEMENTS = 16_384
UNROLLED_NODES = 400_000
# What a function such as `exp` counts as among those, since the back end expands it.
MATH_FUNCTION_NODES = 64
EXTENT_NODES = 1_000
LOOP_DEPTH = 64
ISL_OPERATIONS = 2_000_000
SYMBOLIC_TILE = 2**30
TENSOR_RANK = 32
TENSOR_BYTES = 2**56
# The constants in a library, stored and computed, by architecture and format. AArch64 code reaches
# 4 GiB, and x86-64 has no limit. Each leaves room for the code.
LIBRARY_BYTES = {
    ("aarch64", "elf"): 15 * 2**28,
    ("aarch64", "macho"): 7 * 2**28,
    ("x86_64", "macho"): 7 * 2**28,
    ("armv7", "elf"): 7 * 2**28,
}
# The thread pool's table has this many rows.
THREADS = 256

# Past one of these an ONNX model is refused with a ModelError.
INPUT_DIMENSION = 2**31 - 1
# The nodes to which calls of its functions may expand, and how deep those may nest.
MODEL_NODES, MODEL_CALL_DEPTH = 1_000_000, 40
# A Loop or a Scan may have to be unrolled, and with it those around it.
UNROLLED_STEPS, UNROLLED_IN_ALL = 1024, 4096
# The measured sizes for which one call may have a model compiled again.
PINNED_SIZES = 16
# Det has a few stages for each row, and a DFT is a matrix product.
DETERMINANT_ROWS = 64
FOURIER_POINTS = 8192

# The kernels that a model keeps, when it needs one for each shape or value of an input.
KEPT_KERNELS = 16
# The shapes, and the sets of constants, for which a `jit` function remembers what to call.
KEPT_SHAPES = 256
# Past one of these the disk cache drops its oldest entries.
CACHE_BYTES = 2**31
CACHE_ENTRIES = 5000
# The compressed bytes of nests and machine code that a process remembers.
REMEMBERED_BYTES = 2**24
# The most processes that lower nests beside the one that builds.
WORKERS = 7

# Caps on code growth. Past one the code is right but slower, and a remark says so.

# Lanes that one vector loop may load or compute one at a time, and those in one nest that each
# test or divide. Such work is no faster than a scalar loop, and much longer to compile.
SINGLE_LANES = 2048
COSTLY_LANES = 256
# Copies of an unrolled loop whose bounds vary, each of which needs a test.
TESTED_COPIES = 64
# Operations in an unrolled nest, past which only loops with no tests are written out.
TESTED_UNROLLED_NODES = 16_000
# Times that peeling may copy the body on one path through a nest.
PEEL_DEPTH = 6
# Statements in a loop that is peeled, and in a nest in which any is.
PEELED_LOOP_STATEMENTS = 150
PEELED_NEST_STATEMENTS = 300
# Cuts of one long vector loop into runs, each of which may double its code.
RUN_CUTS = 3
# Trips of a window's loop that is written out at a clamped border.
UNROLLED_WINDOW = 7
# Statements in a loop over interleaved channels that is written out.
UNROLLED_CHANNEL_STATEMENTS = 64
# Tests for a full tile in one stage, and how many may fail and still lead to code that is tested
# again. Each doubles the code for the edges.
TILE_TESTS = 4
EDGE_DEPTH = 2
# Bands of loops in one nest, past which its edges get one general version. Full tiles come first.
SPECIALISED_BANDS = 48
# Windows of memory that one vector is shuffled from, and lookups that one table takes. Past
# either, the load is a gather.
SHUFFLED_WINDOWS = 4
TABLE_LOOKUPS = 4

# Caps that only choose between two ways of writing the same loop.

# The most lanes that a vectorised loop gives one statement. Longer loops are strip-mined.
MAX_LANES = 64
# A stage of at most this many elements may be a register tile, which is computed whole.
TILE_ELEMENTS = 512
# A vector loop of up to this many vectors is written out, so that accumulators stay in registers.
WRITTEN_OUT_VECTORS = 8
# LLVM may unroll a loop of at most this many trips, into at most this many stores. Longer ones are
# the schedule's to unroll.
LLVM_UNROLLED_TRIPS, LLVM_UNROLLED_STORES = 16, 64
# LLVM selects instructions in time quadratic in a block's length, so an expression is cut into
# blocks of about this many nodes.
BASIC_BLOCK_NODES = 1024
# A prefetch of up to this many cache lines stays where it was asked for.
PREFETCH_BURST = 16

# Caps on what one dot product or pairwise sum takes in: terms, lanes, and nodes in each term.
GROUPED_TERMS = 16
GROUPED_LANES = 512
GROUPED_NODES = 64

# Caps on the code that `ops.schedule` asks for.

# Operations that a stage may have after inlining, or that one trip of a sum does for each result.
STAGE_OPERATIONS = 200
# Updates in one trip of a sum's loop.
UNROLLED_UPDATES = 128
# Stages that are attached in one nest, and the register-tiled sums among them.
NEST_MEMBERS, NEST_SUMS = 12, 2
# The phases into which a sum is split, by the remainders that its terms test.
PHASES = 16
# Stages that are copied, in all, for the variants of one region with free sizes.
VARIANT_STAGES = 36
# A loop whose index chooses a formula is unrolled: the most trips of one, and the copies in all.
SWITCH_TRIPS, SWITCH_COPIES = 8, 64
# Levels of blocks in a long sum. Each adds a dimension and a nest, so past this the blocks grow.
SUM_LEVELS = 6

# Caps on analysis.

# What a symbolic size is taken to be, wherever a guess affects only speed or memory.
TYPICAL_EXTENT = 256
# In counting a loop's bytes for `visualize_ir`: the points that are enumerated, and the nested
# conditions that are followed. Deeper ones count as if both branches ran.
FOOTPRINT_POINTS, FOOTPRINT_TESTS = 2**25, 6
# Counting work: the iterations that are enumerated before the rest are sampled, for `explain` and
# for the remark that each build may make.
COUNTED_POINTS, QUICKLY_COUNTED_POINTS = 2**18, 2**13
# `explain` models a kernel, and does not run it, if a call would take longer than this or its
# made-up arguments more bytes.
MEASURED_SECONDS, MEASURED_BYTES = 20, 2**32
# Past one of these, arithmetic on axes is no longer simplified as an index.
INDEX_PRODUCT_TERMS = 32
INDEX_DEGREE = 8
INDEX_DEPTH = 48
# Levels of a sum that are searched for a clamp or a distance, and for a rounding constant.
SPELLING_LEVELS = 4
IDIOM_LEVELS = 8
# Nested conditions that a sum's product may stand under, and still be fused.
FUSED_CHOICES = 4

# Caps on what isl is told. Past one, an index is checked at run time, or a set is widened.
ISL_TEXT = 20_000
ISL_ALTERNATIVES = 16
ISL_NESTED_DIVISIONS = 4
# The operations after which a view, a proof in place or an automatic choice is done without.
ISL_OPTIONAL_OPERATIONS = 100_000
# Convex pieces of a set. isl repeats its work, and a loop its body, for each.
ISL_PIECES = 4
# How far apart a stencil's reads may be, for a vectorised producer to compute the box around them.
STENCIL_REACH = 8
# Conditions such as `i != 3` in one guard. Each can double the pieces of a set.
GUARD_INEQUATIONS = 8
# In matching an intrinsic: orders of the loops that are looked at, those that fit and are tried,
# and for each the orders of commutative operands.
MATCHED_LOOP_ORDERS, MATCHED_PAIRINGS, MATCHED_OPERAND_ORDERS = 720, 24, 512
# The largest factor of a skew, past which an index could overflow, and the largest that is sought.
SKEW_FACTOR, SOUGHT_SKEW = 1024, 8
# The most stack that one buffer may take, and all the buffers of a nest together.
STACK_BUFFER_BYTES = 8 * 1024
STACK_BYTES = 64 * 1024


@contextmanager
def bounded_nesting() -> Iterator[None]:
    """Operator chains are walked without recursion; nested branches and loops are not."""
    try:
        yield
    except RecursionError:
        raise LimitError(
            "conditions or attached stages are nested too deeply to compile",
            "split the expression over several stages, or compute some stages at the root",
        ) from None
