"""The pieces of random graphs. Each takes the builder and a float value, and returns the names of its results."""

import math

import numpy as np
from onnx import TensorProto, helper

END = 2**63 - 1
MOTIFS = []


def motif(weight=1):
    def register(function):
        MOTIFS.extend([function] * weight)
        return function

    return register


def spatial_rank(x):
    if x.rank < 3:
        raise ValueError("not an image")
    return x.rank - 2


def shuffled(b, items):
    return b.sample(list(items), len(items))


def either_order(b, op_type, *operands):
    return b.op(op_type, *shuffled(b, operands))


def math_on(b, name, shape, axis=None):
    """Arithmetic with a constant that is neutral, scalar, or varies along one axis."""
    axis = b.randrange(len(shape)) if axis is None or b.random() < 0.2 else axis % len(shape)
    along = [shape[axis]] + [1] * (len(shape) - 1 - axis)
    sizes = b.choice([[], [1], [1] * (len(shape) + 1), along, along, along])
    constant = b.const(np.full(sizes, b.choice([0, 1, 1e-8]))) if b.random() < 0.25 else b.positive(*sizes)
    op_type = b.choice(["Add", "Sub", "Mul", "Div"])
    return b.op(op_type, name, constant) if op_type == "Div" else either_order(b, op_type, name, constant)


def norm_on(b, name, channels):
    parameters = b.weight(channels), b.weight(channels), b.weight(channels), b.positive(channels)
    return b.op("BatchNormalization", name, *parameters, epsilon=b.choice([1e-5, 0.1]))


def conv_on(b, name, channels, spatial, filters, op_type="Conv", kernel=None, **attributes):
    group = b.choice([g for g in (1, 1, 2, channels) if channels % g == 0 and filters % g == 0])
    kernel = kernel or [b.choice([1, 2, 3]) for _ in range(spatial)]
    sizes = (filters, channels // group) if op_type == "Conv" else (channels, filters // group)
    bias = [b.weight(filters)] if b.random() < 0.5 else []
    return b.op(op_type, name, b.weight(*sizes, *kernel), *bias, group=group, **attributes)


def linear_on(b, name, shape, columns):
    if len(shape) == 2 and b.random() < 0.6:
        flip = b.choice([0, 1])
        bias = b.choice([None, [columns], [1, columns], [], [shape[0], 1]])
        weight = b.weight(*([columns, shape[1]] if flip else [shape[1], columns]))
        scales = {"alpha": b.choice([1.0, 1.0, 0.5]), "beta": b.choice([1.0, 1.0, 0.0, 2.0])}
        return b.op("Gemm", name, weight, *([] if bias is None else [b.weight(*bias)]), transB=flip, **scales)
    stored = b.weight(*b.choice([[], [], [1]]), shape[-1], columns)
    product = b.op("MatMul", name, b.op("Transpose", b.weight(columns, shape[-1])) if b.random() < 0.3 else stored)
    bias = b.choice([None, [columns], [columns], [1, 1, columns], []])
    return product if bias is None else either_order(b, "Add", product, b.weight(*bias))


def window(b, spatial):
    padding = b.choice(
        [{}, {"pads": [b.choice([0, 1]) for _ in range(2 * spatial)]}] * 2
        + [{"auto_pad": b.choice(["VALID", "SAME_UPPER", "SAME_LOWER"])}]
    )
    return padding | b.choice([{}, {"strides": [b.choice([1, 2]) for _ in range(spatial)]}])


def pad_on(b, name, x):
    rank = x.rank
    pads = [b.choice([0, 0, 0, 0, 0, 0, 0, 1] if i % rank < 2 else [0, 0, 1, 1, 1, 2, -1]) for i in range(2 * rank)]
    # Cropping an axis to nothing can crash the runtime.
    pads = [pad if min(a.shape[i % rank] for a in x.arrays) > 2 else max(pad, 0) for i, pad in enumerate(pads)]
    fill = b.choice([[], [], [0], [1], [-math.inf]])
    return b.op("Pad", name, b.ints(pads), *map(b.const, fill), mode=b.choice(["constant"] * 5 + ["edge"]))


@motif(4)
def arithmetic(b, x):
    return math_on(b, x, x.shape, b.choice([1, -1]))


@motif(4)
def activation(b, x):
    for op_type in b.choices(
        ["Relu", "Relu", "Clip", "Clip", "Abs", "Neg", "Tanh", "Identity", "Dropout"], k=b.randint(1, 2)
    ):
        bounds = [b.choice(["", b.const(b.choice([-1, 0, 0.5, 2]))]) for _ in range(2 if op_type == "Clip" else 0)]
        x = b.op(op_type, x, *bounds)
    return x


@motif(2)
def normalization(b, x):
    if b.random() < 0.2:
        return b.op("PRelu", x, b.weight(x.shape[-1]))
    return norm_on(b, x, x.shape[1])


@motif(5)
def convolution(b, x):
    channels, spatial, filters = x.shape[1], spatial_rank(x), b.choice([1, 2, 4])
    name = b.choice([x, x, x, None]) or b.choice([lambda: pad_on(b, x, x), lambda: math_on(b, x, x.shape, 1)])()
    name = conv_on(
        b, name, channels, spatial, filters, b.choice(["Conv", "Conv", "ConvTranspose"]), **window(b, spatial)
    )
    name = norm_on(b, name, filters) if b.random() < 0.4 else name
    return b.op("Relu", name) if b.random() < 0.3 else name


@motif(2)
def pool(b, x):
    spatial = spatial_rank(x)
    op_type, options = b.choice([("MaxPool", {}), ("AveragePool", {"count_include_pad": b.choice([0, 1])})])
    padded = pad_on(b, b.choice([x, b.op("Relu", x)]), x)
    kernel = [b.choice([2, 3]) for _ in range(spatial)]
    return b.op(op_type, padded, kernel_shape=kernel, ceil_mode=b.choice([0, 0, 1]), **options, **window(b, spatial))


@motif(5)
def linear(b, x):
    return [linear_on(b, x, x.shape, b.choice([1, 2, 4, 6])) for _ in range(b.choice([1, 1, 1, 2, 3]))]


@motif(2)
def linear_then_norm(b, x):
    name, shape = linear_on(b, x, x.shape, columns := b.choice([2, 4, 6])), [*x.shape[:-1], columns]
    for _ in range(b.randint(0, 2)):
        name, shape = move_on(b, name, shape)
    return norm_on(b, name, shape[1])


@motif(2)
def join(b, x):
    spatial, op_type = x.rank - 2, b.choice(["Add", "Concat"])
    branches = [
        conv_on(b, x, x.shape[1], spatial, 2, kernel=[1] * spatial) if spatial > 0 else linear_on(b, x, x.shape, 2)
        for _ in range(2)
    ]
    axis = b.choice([1, 1, 0, -1])
    joined = b.op("Add", *branches) if op_type == "Add" else b.op("Concat", *branches, axis=axis)
    return norm_on(b, joined, 4 if op_type == "Concat" and axis % x.rank == 1 else 2)


def regrouped(b, shape):
    """A shape of the same size, with two axes merged or one cut in two."""
    axis = b.randrange(len(shape))
    if b.random() < 0.5 and axis + 1 < len(shape):
        return [*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]]
    part = b.choice([part for part in (1, 2, 3, shape[axis]) if shape[axis] % part == 0])
    return [*shape[:axis], part, shape[axis] // part, *shape[axis + 1 :]]


def move_on(b, name, shape):
    kind = b.choice(["Transpose", "Transpose", "Reshape", "Reshape", "Unsqueeze", "Squeeze", "Flatten"])
    axis = b.randrange(len(shape))
    if kind == "Transpose":
        order = shuffled(b, range(len(shape))) if b.random() < 0.5 else [0, *shuffled(b, range(1, len(shape)))]
        return b.op(kind, name, perm=order), [shape[i] for i in order]
    if kind == "Flatten":
        return b.op(kind, name, axis=axis), [math.prod(shape[:axis]), math.prod(shape[axis:])]
    if kind == "Squeeze" and shape[axis] == 1:
        return b.listing(kind, name, [axis]), shape[:axis] + shape[axis + 1 :]
    if kind != "Reshape":
        return b.listing("Unsqueeze", name, [b.choice([axis, axis - len(shape) - 1])]), [
            *shape[:axis],
            1,
            *shape[axis:],
        ]
    after = b.choice([shape, regrouped(b, shape), regrouped(b, shape)])
    target = [0 if shape[i : i + 1] == [size] and b.random() < 0.7 else size for i, size in enumerate(after)]
    target[b.choice([0, b.randrange(len(target))])] = -1
    if b.random() < 0.3 and target[0] == 0:
        size = b.listing("Unsqueeze", b.op("Gather", b.op("Shape", name), b.ints(0)), [0])
        return b.op(kind, name, b.op("Concat", size, b.ints(target[1:]), axis=0)), after
    return b.op(kind, name, b.ints(target)), after


@motif(8)
def moves(b, x):
    name, shape = x, x.shape
    for _ in range(b.randint(1, 4)):
        name, shape = move_on(b, name, shape)
    return name


@motif(4)
def slices(b, x):
    name = x
    for _ in range(b.randint(1, 2)):
        axes = [axis - b.choice([0, x.rank]) for axis in b.sample(range(x.rank), b.choice([1, 1, 2]))]
        cuts = [
            b.choice(
                [(0, END, 1), (0, 4, 1), (1, END, 1), (0, -1, 1), (1, 9, 2), (-2, END, 1), (0, 1, 1), (-1, -END, -1)]
            )
            for _ in axes
        ]
        starts, ends, steps = map(b.ints, zip(*cuts, strict=True))
        name = b.op("Slice", name, starts, ends, b.ints(axes), steps)
    return name


@motif(2)
def gather(b, x):
    indices = b.choice([0, -1, 1, [0], [0, 1], [1, 0], [0, 2], [-2, -1], [-1, 0], [[0, 1]], [0, 0], [0, 1, 3]])
    return b.op("Gather", x, b.ints(indices), axis=b.axis(x.rank))


@motif(2)
def concat(b, x):
    inner = b.op("Concat", *[x] * b.randint(1, 2), axis=(axis := b.axis(x.rank)))
    return b.op("Concat", *shuffled(b, [inner, b.op("Neg", x)]), axis=b.choice([axis, axis % x.rank, b.axis(x.rank)]))


@motif(3)
def split(b, x):
    axis = b.choice([1, -1, b.axis(x.rank)])
    half, shape = x.shape[axis] // 2, x.shape
    if not half or b.random() < 0.1:
        return b.listing("Split", x, [x.shape[axis]], axis=axis)
    parts, shape[axis] = b.listing("Split", x, [half, x.shape[axis] - half], axis=axis, outputs=2), half
    if x.rank > 2 and b.random() < 0.4:
        convolved = [conv_on(b, part, shape[1], x.rank - 2, 3, kernel=[1] * (x.rank - 2)) for part in parts]
        return b.op("Concat", *convolved, axis=1)
    state, results = b.getstate(), []
    for part in parts:  # the same draw for each branch
        b.setstate(state)
        results.append(move_on(b, *move_on(b, part, shape))[0])
    return results


@motif(3)
def reduction(b, x):
    axes = b.choice([list(range(2, x.rank)) or [0], [b.axis(x.rank)], b.sample(range(x.rank), min(2, x.rank))])
    reduced = b.listing(b.choice(["ReduceMean", "ReduceMax", "ReduceSum"]), x, axes, keepdims=b.choice([0, 0, 1]))
    return b.choice([reduced, b.listing("Unsqueeze", reduced, b.choice([axes, [0]]))])


@motif(3)
def ranking(b, x):
    if not any(x is value for value, _ in b.inputs):
        raise ValueError("computed values may nearly tie")
    function = b.choice(["Exp", "Sigmoid", "Relu", "Neg", "Softmax", "LogSoftmax"])
    scores = b.op(function, x, **({"axis": b.axis(x.rank)} if "max" in function else {}))
    if b.random() < 0.5:
        return b.op("TopK", scores, b.ints([1]), axis=b.axis(x.rank), outputs=2)[1]
    return b.op(b.choice(["ArgMax", "ArgMin"]), scores, axis=b.axis(x.rank), keepdims=b.choice([0, 1]))


@motif()
def softmax(b, x):
    return b.op("Log", b.op("Softmax", b.op("Tanh", x), axis=b.axis(x.rank)))


@motif(2)
def casts(b, x):
    if b.random() < 0.5:
        name = b.op("Cast", x, to=b.choice([TensorProto.FLOAT, TensorProto.DOUBLE]))
        return b.op("CastLike", name, x) if b.opset >= 15 else b.op("Cast", name, to=TensorProto.FLOAT)
    name = b.op("Shape", x)
    for _ in range(b.randint(1, 3)):
        name = b.op("Cast", name, to=b.choice([1, 2, 3, 6, 7, 9, 11, 12]))
    name = b.op("Cast", name, to=TensorProto.UINT32)
    return b.op("BitShift", name, b.const(b.choice([0, 1, 2]), np.uint32), direction=b.choice(["LEFT", "RIGHT"]))


@motif(2)
def gelu(b, x):
    if b.random() < 0.5:
        curve = b.op("Erf", b.op("Div", x, b.const(b.choice([math.sqrt(2)] * 3 + [1.41]))))
    else:
        cube = either_order(b, "Mul", b.op("Pow", x, b.const(3)), b.const(0.044715))
        curve = b.op("Tanh", either_order(b, "Mul", either_order(b, "Add", x, cube), b.const(math.sqrt(2 / math.pi))))
    factors = shuffled(b, [x, b.const(b.choice([0.5, 0.5, [[0.5]], 0.25])), either_order(b, "Add", curve, b.const(1))])
    return either_order(b, "Mul", factors[0], b.op("Mul", *factors[1:]))


@motif(2)
def einsum(b, x):
    left = "abcde"[: x.rank]
    right = shuffled(b, b.sample(left, b.randint(1, x.rank)) + ["y", "z"][: b.randint(0, 2)])
    result = shuffled(b, [c for c in sorted({*left, *right}) if c not in left or c not in right or b.random() < 0.4])
    weight = b.weight(*(x.shape[left.index(c)] if c in left else 2 for c in right))
    return b.op("Einsum", x, weight, equation=f"{left},{''.join(right)}" + b.choice(["", "->" + "".join(result)]))


@motif(2)
def attention(b, x):
    if b.opset >= 23 and x.rank in (3, 4):
        heads = {"q_num_heads": 2, "kv_num_heads": 2} if x.rank == 3 else {}
        mask = b.choice(
            [[], [b.const(b.numbers.random([x.shape[-2]] * 2) < 0.6, bool)], [b.weight(*[x.shape[-2]] * 2)]]
        )
        return b.op(
            "Attention", x, b.op("Tanh", x), x, *mask, is_causal=b.choice([0, 1]), softcap=b.choice([0.0, 2.0]), **heads
        )
    keys = b.op("Transpose", b.op("Tanh", x), perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
    weights = b.op("Softmax", b.op("Mul", b.op("MatMul", x, keys), b.const(0.25)), axis=-1)
    return b.op("MatMul", b.choice([weights, b.op("Where", b.op("IsNaN", weights), b.const(0), weights)]), x)


@motif(3)
def mask(b, x):
    length = b.op("Gather", b.op("Shape", x), b.ints(-1))
    positions = b.op("Add", b.op("Range", b.ints(0), length, b.ints(1)), b.ints(b.choice([0, 0, -1, 1])))
    condition = b.op(b.choice(["Less", "Greater"]), *shuffled(b, [positions, b.ints(b.choice([-1, 0, 1, 9]))]))
    condition = b.choice([condition, b.op("Not", condition), b.const(b.choice([True, [False]]), bool)])
    filled = b.op("ConstantOfShape", b.op("Shape", x), value=helper.make_tensor("", 1, [1], [b.choice([0, 1])]))
    branches = shuffled(b, [b.choice([x, filled, b.const(0)]), b.const(b.choice([1, [[-2]]]))])
    return either_order(b, b.choice(["Add", "Mul"]), x, b.op("Where", condition, *branches))


@motif()
def expand(b, x):
    return b.op("Expand", x, b.choice([b.op("Shape", x), b.ints([1] * b.randint(0, 5)), b.ints([2, *x.shape[1:]])]))


@motif()
def twins(b, x):
    state, results = b.getstate(), []
    for _ in range(2):
        b.setstate(state)
        results.append(b.choice([activation, slices, moves])(b, x))
    return b.choice([results, b.op("Mul", *results)])


@motif()
def space_to_depth(b, x):
    offsets = b.sample([(0, 0), (0, 1), (1, 0), (1, 1)], b.choice([2, 4]))
    bounds = b.ints([END, END]), b.ints([2, 3]), b.ints([2, 2])
    return b.op("Concat", *(b.op("Slice", x, b.ints(offset), *bounds) for offset in offsets), axis=1)


@motif()
def quantized(b, x):
    scale, zero = b.const(2**-20), b.const(0, np.int8)  # it saturates, so no value is near a rounding step
    x = b.op("QuantizeLinear", b.op("Sign", b.op("Exp", b.op("Tanh", x))), scale, zero)
    return b.op("DequantizeLinear", x, b.const(0.01), zero)


def body(b, build, inputs=()):
    nodes, constants = len(b.nodes), len(b.constants)
    outputs = [helper.make_tensor_value_info(name, dtype, None) for name, dtype in build()]
    graph = helper.make_graph(b.nodes[nodes:], b.name(), inputs, outputs, b.constants[constants:])
    del b.nodes[nodes:], b.constants[constants:]
    return graph


@motif(2)
def control_flow(b, x):
    def same_shape(name):
        return b.op("Identity", activation(b, b.op("Mul", b.op("Add", name, b.const(0)), b.op("Sqrt", b.positive()))))

    if b.random() < 0.6:
        condition = b.op("Greater", b.op("Size", x), b.ints(b.choice([-1, x.arrays[0].size])))
        branches = [body(b, lambda: [(same_shape(x), TensorProto.FLOAT)]) for _ in range(2)]
        return b.op("If", condition, then_branch=branches[0], else_branch=branches[1])
    turn, going, carried = (b.name() for _ in range(3))
    inputs = [
        helper.make_tensor_value_info(*declared) for declared in ((turn, 7, []), (going, 9, []), (carried, 1, None))
    ]
    grown = b.choice([lambda: b.op("Concat", carried, x, axis=0), lambda: b.op("Add", carried, same_shape(x))])
    loop = body(
        b, lambda: [(b.op("Identity", going), TensorProto.BOOL), (same_shape(grown()), TensorProto.FLOAT)], inputs
    )
    return b.op("Loop", b.ints(2), b.const(True, bool), x, body=loop)
