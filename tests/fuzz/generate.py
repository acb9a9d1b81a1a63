"""Makes a program from a seed."""

from random import Random

import torch

from tests.fuzz import mesh_statements, statements
from tests.fuzz.blanks import DTYPES, FLOATS, Blanks, sampled
from tests.fuzz.draft import Draft, UnfitError
from tests.fuzz.execute import runs_on_cpu
from tests.fuzz.meshes import MESHES, random_spec
from tests.fuzz.program import Program, assigned_by, variables_in

# These cost several times what a plain program does.
COMPILED_SHARE = 0.06
CHANGING_SHARE = 0.06
LARGE_SHARE = 0.01
GRADIENT_SHARE = 0.3
# The shares of compiled programs, of changing sizes and of gradients on a mesh.
MESH_SHARES = (0.01, 0.04, 0.4)

# Each has other data, which costs no compile. Where sizes change, the third is padded and the fourth reuses that.
ITERATIONS = 4
# A tile in the wrong place shows on nearly any data.
MESH_ITERATIONS = 2

# The weight, the templates, and whether they are expressions.
FAMILIES = [
    (14, statements.VIEWS, True),
    (10, statements.MOVES, True),
    (16, statements.ARITHMETIC, True),
    (9, statements.FUNCTIONS, True),
    (8, statements.FORMULAS, True),
    (9, statements.REDUCTIONS, True),
    (4, statements.SORTS, True),
    (5, statements.LAYERS, True),
    (3, statements.ATTENTION, True),
    (4, statements.SCATTERS, True),
    (10, statements.WRITES, False),
    (9, statements.SHIFTS, False),
    (1, statements.READS, False),
]
MESH_FAMILIES = [
    *FAMILIES,
    (14, mesh_statements.MARKS, True),
    (5, mesh_statements.MARKS_IN_PLACE, False),
    (22, mesh_statements.CONVOLUTIONS, True),
    (12, mesh_statements.WINDOWS, True),
    (5, mesh_statements.PADS, True),
    (5, mesh_statements.TRANSFORMS, True),
    (3, mesh_statements.MATRICES, True),
    (7, mesh_statements.PRODUCTS, True),
    (3, mesh_statements.DRAWS, True),
    (5, mesh_statements.INDEXING, True),
    (8, statements.SCATTERS, True),
    (4, statements.REDUCTIONS, True),
]


def _first_shapes(random, changes):
    rank = random.choice([1, 2, 2, 2, 3, 3])
    shape = [random.choice([1, 2, 3, 4, 4, 5, 6, 8, 9]) for _ in range(rank)]
    # XLA's loops have a vector part and a remainder, and its reductions split long axes.
    if random.random() < 0.4:
        shape[random.randrange(rank)] = random.choice([16, 17, 33, 64, 70, 130])
    # Some of the tuning rules act only on large arrays.
    if not changes and random.random() < LARGE_SHARE:
        shape = random.sample([128, 136], 2)
    if not changes:
        return [tuple(shape)] * ITERATIONS
    # Now and then a size crosses into the next bucket.
    sizes = range(50, 80) if random.random() < 0.1 else range(3, 24)
    axes = random.sample(range(rank), random.choice([1, 1, min(rank, 2)]))
    courses = {axis: random.sample(sizes, ITERATIONS) for axis in axes}
    for course in courses.values():
        # A size that first shrinks and then grows takes two buckets, and so one more compile.
        course[:2] = sorted(course[:2], reverse=random.random() < 0.15)
    return [tuple(courses[a][i] if a in courses else shape[a] for a in range(rank)) for i in range(ITERATIONS)]


def _first_shapes_on_mesh(random, changes):
    """Most sizes divide by some of a mesh's axes, and few by all."""
    shape = [
        random.choice([1, 2, 3, 4, 4, 4, 5, 6, 6, 7, 8, 8, 12]) for _ in range(random.choice([1, 2, 2, 3, 3, 3, 4, 4]))
    ]
    if not changes:
        return [tuple(shape)] * MESH_ITERATIONS
    axis, sizes = random.randrange(len(shape)), random.sample(range(3, 17), ITERATIONS)
    return [(*shape[:axis], size, *shape[axis + 1 :]) for size in sorted(sizes[:2]) + sizes[2:]]


def _specs(draft, random, names):
    """The first input is always marked, so that the program is on the mesh."""
    marked = [name for i, name in enumerate(names) if i == 0 or random.random() < 0.7]
    return {name: random_spec(random, draft.mesh[1], draft.shapes(name)[0]) for name in marked}


def _add_statement(draft, random):
    families, blanks = (MESH_FAMILIES, mesh_statements.MeshBlanks) if draft.mesh else (FAMILIES, Blanks)
    _, templates, is_expression = random.choices(families, [weight for weight, *_ in families])[0]
    # Mostly the newest, since faults of fusion need chains.
    x = draft.operands[-1] if random.random() < 0.65 else random.choice(draft.operands)
    if not is_expression and draft.overlaps_itself(x):
        return
    before = list(draft.operands)
    try:
        text = random.choice(templates).format_map(blanks(draft, random, x, writes=not is_expression))
        draft.add_line(f"{draft.new_name('v')} = {text}" if is_expression else text)
    except UnfitError:
        draft.operands = before


def _outputs(draft, random):
    """Each variable that nothing reads afterwards, and a few others: returning all would keep XLA from fusing."""
    unread = {}
    for line in draft.lines:
        target, *sources = variables_in(line)
        if not assigned_by(line):
            # The whole of what a view was taken from, so that a write outside the view shows.
            target = next(name for name in [*draft.inputs, *draft.operands] if draft.share_memory(name, target))
        unread |= dict.fromkeys(unread.keys() & sources, False) | {target: True}
    return tuple(name for name, is_unread in unread.items() if is_unread or random.random() < 0.15)


def _rereads(draft, random, outputs):
    def is_rereadable(name):
        return all(y.dtype != torch.bool and y.dim() and y.numel() for y in draft.values(name))

    names = list(filter(is_rereadable, outputs))
    return ((random.choice(names), random.choice(statements.REREADS)),) if names else ()


def _attempt(random, is_compiled, changes, has_gradients, mesh):
    shapes = (_first_shapes_on_mesh if mesh else _first_shapes)(random, changes)
    draft = Draft(len(shapes), mesh)
    dtype = random.choice(FLOATS if has_gradients else DTYPES)
    draft.operands.append(draft.add_input(sampled(random, shapes, dtype), has_gradients))
    length = random.randint(2, 5)
    for _ in range(10 * length):
        if len(draft.lines) < length:
            _add_statement(draft, random)
    inputs, outputs = draft.used_inputs(), _outputs(draft, random)
    leaves = tuple(name for name in draft.leaves if name in inputs)
    rereads = _rereads(draft, random, outputs)
    specs = _specs(draft, random, inputs) if mesh else {}
    return Program(
        inputs, tuple(draft.lines), outputs, rereads, leaves, is_compiled, draft.changes_sizes(), mesh, specs
    )


def _is_miscompiled_by_pytorch(program):
    """Its tracing adds up the copies in a write to an expanded tensor, on every device. Such writes are deprecated."""
    return program.is_compiled and any(".expand(" in line and not assigned_by(line) for line in program.lines)


def generate(seed, on_mesh=False):
    random = Random(seed)
    shares = MESH_SHARES if on_mesh else (COMPILED_SHARE, CHANGING_SHARE, GRADIENT_SHARE)
    style = [random.random() < share for share in shares]
    mesh = random.choice(MESHES) if on_mesh else None
    while True:
        program = _attempt(random, *style, mesh)
        # A reread always computes something. A write can spoil what autograd saved, which only the backward pass shows.
        if program.rereads and runs_on_cpu(program) and not _is_miscompiled_by_pytorch(program):
            return program
