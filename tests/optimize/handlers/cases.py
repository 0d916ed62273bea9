"""For each ONNX handler, graphs on which it fires, with the operators that it leaves, and near misses."""

from typing import NamedTuple


class Case(NamedTuple):
    text: str
    leaves: str | None  # None when the handler must not fire
    opset: int


def fires(text, leaves, opset=20):
    return Case(text, leaves, opset)


def spares(text, opset=20):
    return Case(text, None, opset)


X = "float[n,4] x"
IMAGE = "float[n,4,6,6] x"
CONV = f"{IMAGE}, float[4,4,3,3] W, float[4] B"
NORM = "float[4] G, float[4] H, float[4] M, float[4] V"
BN = "BatchNormalization"
END = 2**63 - 1
QKV = "float[n,2,s,4] q, float[n,2,s,4] k, float[n,2,s,4] v"
SCORES = "t = Transpose<perm=[0,1,3,2]>(k) p = MatMul(q, t)"
ERF = "<float r = {1.4142135}, float one = {1}, float half = {0.5}>"
TANH = "<float a = {0.044715}, float b = {0.7978846}, float one = {1}, float half = {0.5}, float three = {3}>"
FOCUS = f"""<int64[2] o00 = {{0,0}}, int64[2] o01 = {{0,1}}, int64[2] o10 = {{1,0}}, int64[2] o11 = {{1,1}},
    int64[2] e = {{{END},{END}}}, int64[2] a = {{2,3}}, int64[2] s = {{2,2}}>"""

NORMAL_FORMS = {
    "AdjustAdd": [
        fires(f"({X}, float[4] C) => (y) {{y = Add(C, x)}}", "Add"),
        fires(f"({X}, float[4] C) => (y) {{y = Sub(x, C)}}", "Add"),
        spares(f"({X}, float[4] C) => (y) {{y = Sub(C, x)}}"),
        spares("(uint8[4] x, uint8[4] C) => (y) {y = Sub(x, C)}"),
    ],
    "AdjustConstantMathInputRank": [
        fires(f"({IMAGE}, float[6] V) => (y) {{y = Div(x, V)}}", "Div"),
        spares(f"({X}, float[1,1,4] C) => (y) {{y = Mul(x, C)}}"),
    ],
    "CanonicalizeConvolutionDefault": [
        fires(f'({CONV}) => (y) {{y = Conv<auto_pad="SAME_LOWER", strides=[2,2]>(x, W)}}', "Conv"),
        fires('(float[1,4,h,w] x, float[4,4,2,3] W) => (y) {y = Conv<auto_pad="SAME_UPPER">(x, W)}', "Conv"),
        fires(f"({CONV}) => (y) {{y = ConvTranspose(x, W)}}", "ConvTranspose"),
        spares('(float[1,4,h,w] x, float[4,4,3,3] W) => (y) {y = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, W)}'),
    ],
    "NormalizeSpatialMeanKeepdimFalse": [
        fires(f"({IMAGE}) => (y) {{y = ReduceMean<axes=[-1,2], keepdims=0>(x)}}", "GlobalAveragePool Flatten", 13),
        spares(f"({IMAGE}) => (y) <int64[2] a = {{1,2}}> {{y = ReduceMean<keepdims=0>(x, a)}}"),
    ],
    "DecomposeMaxDimKeepdimFalse": [
        fires(f"({IMAGE}) => (y) <int64[1] a = {{-3}}> {{y = ReduceMax<keepdims=0>(x, a)}}", "ReduceMax Squeeze"),
        fires(f"({IMAGE}) => (y) {{y = ReduceMax<keepdims=0>(x)}}", "ReduceMax Squeeze", 11),
        spares(f"({IMAGE}) => (y) {{y = ReduceMax<keepdims=0, noop_with_empty_axes=1>(x)}}"),
    ],
    "DecomposePReluToReluMath": [
        fires(f"({IMAGE}, float[4,1,1] S) => (y) {{y = PRelu(x, S)}}", "Relu Neg Relu Mul Sub"),
        spares("(int8[4] x, float V, float[4] S) => (y) {d = DequantizeLinear(x, V) y = PRelu(d, S)}"),
    ],
    "DecomposeScaledDotProductAttention": [
        fires(f"({QKV}) => (y) {{y = Attention(q, k, v)}}", "Transpose MatMul Mul Softmax MatMul", 23),
        fires(
            f"({QKV}, bool[s,s] m) => (y) {{y = Attention<scale=0.3>(q, k, v, m)}}",
            "Transpose MatMul Mul Where Add Softmax ReduceMax Equal Where MatMul",
            23,
        ),
        fires(
            """(float[n,s,16] q, float[n,s,8] k) => (y)
            {y = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(q, k, k)}""",
            "Reshape Transpose Reshape Transpose Reshape Transpose Gather Gather Transpose MatMul Mul "
            "Shape Shape Concat Expand Squeeze Trilu Add Softmax MatMul Transpose Reshape",
            23,
        ),
        spares(f"({QKV}) => (y, scores) {{y, , , scores = Attention(q, k, v)}}", 23),
    ],
    "ReplaceTypeAsWithCast": [
        fires(f"({X}, double[2] like) => (y) {{y = CastLike(x, like)}}", "Cast"),
        spares(f"({X}) => (float[n,4] y) {{like = com.microsoft.QuickGelu(x) y = CastLike(x, like)}}"),
    ],
    "ReplaceBitwiseRightShiftWithDiv": [
        fires('(uint32[n,2] x) => (y) <uint32[2] s = {3,31}> {y = BitShift<direction="RIGHT">(x, s)}', "Div"),
        fires('(uint8[n] x) => (y) <uint8 s = {2}> {y = BitShift<direction="RIGHT">(x, s)}', "Div"),
        spares('(uint32[n] x) => (y) <uint32 s = {3}> {y = BitShift<direction="LEFT">(x, s)}'),
        spares('(uint8[n] x) => (y) <uint8 s = {8}> {y = BitShift<direction="RIGHT">(x, s)}'),
    ],
    "ReplaceEinsumWithMatmul": [
        fires(f'({QKV}) => (y) {{y = Einsum<equation="bhid,bhjd->bhij">(q, k)}}', "Transpose MatMul"),
        fires('(float[n,s,4] x, float[4,3] W) => (y) {y = Einsum<equation="...i, ij">(x, W)}', "MatMul"),
        fires(
            '(float[n,s,2,4] x, float[2,4,3] W) => (y) {y = Einsum<equation="bshd,hde->bes">(x, W)}',
            "Reshape Reshape MatMul Transpose",
        ),
        spares('(float[4,4] x, float[4,3] W) => (y) {y = Einsum<equation="ii,ij->j">(x, W)}'),
    ],
    "ReplaceAddmmWithLinear": [
        fires(f"({X}, float[3,4] W, float[1,3] B) => (y) {{y = Gemm<transB=1, alpha=2.0, beta=0.5>(x, W, B)}}", "Gemm"),
        fires("(float[4,n] x, float[4,3] W) => (y) {y = Gemm<transA=1>(x, W)}", "Transpose Gemm"),
        spares(f"({X}, float[3,4] w) => (y) {{y = Gemm<transB=1>(x, w)}}"),
    ],
    "ReplaceMatmul2dWithLinear": [
        fires(f"({X}, float[4,3] W, float[3] B) => (y) {{p = MatMul(x, W) y = Add(B, p)}}", "Gemm"),
        fires(f"({X}, float[4,3] W, float[1,1,3] B) => (y) {{p = MatMul(x, W) y = Add(p, B)}}", "Gemm Add"),
        spares(f"({X}, float[4] W) => (y) {{y = MatMul(x, W)}}"),
    ],
    "ReplaceMatmul3dWithLinear": [
        fires("(float[n,s,4] x, float[1,4,3] W, float[1,1,3] B) => (y) {p = MatMul(x, W) y = Add(B, p)}", "MatMul Add"),
        spares("(float[2,s,4] x, float[2,4,3] W) => (y) {y = MatMul(x, W)}"),
    ],
    "ReplaceMatmulWithLinear": [
        fires(f"({IMAGE}, float[6,3] W, float B) => (y) {{p = MatMul(x, W) y = Add(p, B)}}", "MatMul Add"),
        spares("(float[4] x, float[1,4,3] W) => (y) {y = MatMul(x, W)}"),
    ],
    "ReplaceMatmulWithBmm": [
        fires(f"({X}, float[4,3] w) => (y) {{y = MatMul(x, w)}}", "Unsqueeze Unsqueeze MatMul Squeeze"),
        fires(
            "(float[n,2,s,4] x, float[n,2,4,s] w) => (y) {y = MatMul(x, w)}",
            "Shape Slice ReduceProd Shape Slice Concat Reshape Shape Slice Concat Reshape MatMul "
            "Shape Slice Shape Slice Concat Reshape",
        ),
        spares("(float[n,2,3,4] x, float[n,1,4,3] w) => (y) {y = MatMul(x, w)}"),
    ],
    "ReplaceGatherWithSliceReshape": [
        fires(f"({X}) => (y) <int64 i = {{-1}}> {{y = Gather(x, i)}}", "Slice Squeeze"),
        fires(f"({IMAGE}) => (y) <int64[3] i = {{4,2,0}}> {{y = Gather<axis=-1>(x, i)}}", "Slice"),
        fires(f"({IMAGE}) => (y) <int32[2,2] i = {{1,2,3,4}}> {{y = Gather<axis=2>(x, i)}}", "Slice Reshape"),
        spares(f"({IMAGE}) => (y) <int64[3] i = {{0,1,3}}> {{y = Gather<axis=2>(x, i)}}"),
        spares(f"({X}) => (y) <int64[2] i = {{-1,0}}> {{y = Gather(x, i)}}"),
    ],
    "ReplaceGatherWithConv": [
        fires(
            f"""({IMAGE}) => (y) {FOCUS} {{p = Slice(x, o00, e, a, s) q = Slice(x, o10, e, a, s)
            r = Slice(x, o01, e, a, s) t = Slice(x, o11, e, a, s) y = Concat<axis=1>(p, q, r, t)}}""",
            "Conv",
        ),
        fires(
            f"""({IMAGE}) => (y) <int64[3] e = {{0,2,4}}, int64[3] o = {{1,3,5}}> {{p = Gather<axis=2>(x, e)
            q = Gather<axis=3>(p, e) r = Gather<axis=3>(p, o) y = Concat<axis=1>(r, q)}}""",
            "Conv",
        ),
        spares(
            f"""({IMAGE}) => (y) {FOCUS}
            {{p = Slice(x, o00, e, a, s) q = Slice(x, o11, e, a, s) y = Concat<axis=2>(p, q)}}"""
        ),
    ],
}

FOLDING = {
    "FuseConstantPath": [
        fires(f"({X}, float[4] V) => (y) {{r = Sqrt(V) s = Add(r, V) y = Mul(x, s)}}", "Mul"),
        fires(
            f"""({IMAGE}) => (y) <int64[1] r = {{-1}}>
            {{n = Shape<end=1>(x) s = Concat<axis=0>(n, r) y = Reshape(x, s)}}""",
            "Reshape",
        ),
        fires(
            f"""({X}) => (y) <bool c = {{0}}> {{y = If(c) <then_branch = a () => (float[n,4] t) {{t = Neg(x)}},
            else_branch = b () => (float[n,4] t) <float k = {{2}}> {{t = Mul(x, k)}}>}}""",
            "Mul",
        ),
        spares(f"({X}) => (y) {{r = RandomNormal<shape=[4], seed=1.0>() y = Add(x, r)}}"),
        spares(f"({X}, int8[4,3] W, float V) => (y) {{w = DequantizeLinear(W, V) y = MatMul(x, w)}}"),
        spares(f"({X}, int8[4,3] W, float V) => (y) {{c = Cast<to=1>(W) w = Mul(c, V) y = MatMul(x, w)}}"),
        spares("(float x, float C) => (y) <int64[2] s = {1024,1024}> {c = Expand(C, s) y = Add(x, c)}"),
    ],
    "FoldArangeToConstant": [
        fires(f"({X}) => (y) <float a = {{1}}, float b = {{5}}> {{r = Range(a, b, a) y = Add(x, r)}}", "Add"),
        spares("(int64 n) => (y) <int64 a = {1}> {y = Range(a, n, a)}"),
    ],
    "FoldConstantPermute": [
        fires(f"({X}, float[1500,4] W) => (y) {{w = Transpose(W) y = MatMul(x, w)}}", "MatMul"),
        spares(
            """(int64[n] x, float[1024,512] W) => (y)
            {e = Gather(W, x) w = Transpose(W) y = MatMul(e, w)}"""  # tied to the embedding
        ),
    ],
    "FoldTensorCreationOps": [
        fires("(float[2,3] x) => (y) {s = Shape(x) c = ConstantOfShape<value=float[1]{2}>(s) y = Mul(x, c)}", "Mul"),
        fires("(float[3,3] x) => (y) {c = EyeLike<k=1>(x) y = Add(x, c)}", "Add"),
        spares(f"({X}) => (y) {{s = Shape(x) y = ConstantOfShape(s)}}"),
    ],
    "FoldConstantBoolMask": [
        fires(f"({X}, float C) => (y) <bool[4] m = {{1,1,1,1}}> {{r = Relu(x) y = Where(m, r, C)}}", "Relu"),
        fires("(float[4] x, float[3,4] z) => (y) <bool m = {0}> {y = Where(m, z, x)}", "Expand"),
        fires(f"({X}, float[4] A, float B, bool[4] M) => (y) {{c = Where(M, A, B) y = Add(x, c)}}", "Add"),
        fires(
            f"({QKV}) => (y) <float z = {{0}}> {{{SCORES} w = Softmax(p) m = IsNaN(w) y = Where(m, z, w)}}",
            "Transpose MatMul Softmax",
        ),
        spares(f"({X}, float C) => (y) <bool[4] m = {{1,0,1,1}}> {{y = Where(m, x, C)}}"),
        spares(
            f"""({QKV}, bool[s,s] keep) => (y) <float z = {{0}}, float never = {{-inf}}> {{{SCORES}
            b = Where(keep, z, never) a = Add(p, b) w = Softmax(a) m = IsNaN(w) y = Where(m, z, w)}}"""
        ),
    ],
    "RemoveNoOpCast": [
        fires(f"({X}) => (y) {{r = Relu(x) y = Cast<to=1>(r)}}", "Relu"),
        spares(f"({X}) => (y) {{y = Cast<to=10>(x)}}"),
    ],
    "RemoveNoOpConcat": [
        fires(f"({X}) => (y) {{c = Concat<axis=0>(x) y = Relu(c)}}", "Relu"),
        fires(f"({X}, float[0,4] E) => (y) {{c = Concat<axis=0>(E, x) y = Relu(c)}}", "Relu"),
        spares(f"({X}) => (y) {{y = Concat<axis=0>(x, x)}}"),
    ],
    "RemoveNoOpExpand": [
        fires(f"({X}) => (y) <int64[2] s = {{1,4}}> {{e = Expand(x, s) y = Relu(e)}}", "Relu"),
        spares(f"({X}) => (y) <int64[3] s = {{1,1,4}}> {{y = Expand(x, s)}}"),
        spares(f"({X}) => (y) <int64[2] s = {{4,4}}> {{y = Expand(x, s)}}"),
    ],
    "RemoveNoOpFlatten": [
        fires(f"({X}) => (y) {{f = Flatten(x) y = Relu(f)}}", "Relu"),
        spares(f"({X}) => (y) {{y = Flatten<axis=0>(x)}}"),
    ],
    "RemoveNoOpMath": [
        fires(
            f"({X}) => (y) <float z = {{0}}, float[1] o = {{1}}> {{a = Add(z, x) m = Div(a, o) y = Relu(m)}}", "Relu"
        ),
        spares(f"({X}) => (y) <float tiny = {{1e-8}}> {{y = Add(x, tiny)}}"),
        spares(f"({X}) => (y) <float z = {{0}}> {{y = Sub(z, x)}}"),
        spares("(float[n,1] x) => (y) <float[2] o = {1,1}> {y = Mul(x, o)}"),
    ],
    "RemoveNoOpPad": [
        fires(f"({X}) => (y) <int64[4] p = {{0,0,0,0}}> {{a = Pad(x, p) y = Relu(a)}}", "Relu"),
        spares(f"({X}) => (y) <int64[4] p = {{0,1,0,-1}}> {{y = Pad(x, p)}}"),
    ],
    "RemoveNoOpReshape": [
        fires(f"({X}) => (y) <int64[2] s = {{-1,4}}> {{a = Reshape(x, s) b = Identity(a) y = Relu(b)}}", "Relu"),
        spares("(float[a,b] x, float[b,a] z) => (y) {s = Shape(z) y = Reshape(x, s)}"),
        spares(f"({X}) => (y) {{y = Identity(x)}}"),
    ],
    "RemoveNoOpSlice": [
        fires(
            f"({X}) => (y) <int64[2] b = {{0,0}}, int64[2] e = {{{END},9}}> {{a = Slice(x, b, e) y = Relu(a)}}", "Relu"
        ),
        spares(f"({X}) => (y) <int64[1] b = {{0}}, int64[1] e = {{3}}> {{y = Slice(x, b, e)}}"),
        spares(f"({X}) => (y) <int64[1] b = {{-1}}, int64[1] e = {{-9}}> {{y = Slice(x, b, e, b, b)}}"),
    ],
    "RemoveNoOpSplit": [
        fires(f"({X}) => (y) {{a = Split<axis=1>(x) y = Relu(a)}}", "Relu", 13),
        spares(f"({X}) => (y) {{y, unread = Split<axis=1, num_outputs=2>(x)}}"),
    ],
    "RemoveNoOpSqueeze": [
        fires("(float[3,4] x) => (y) {a = Squeeze(x) y = Relu(a)}", "Relu"),
        spares(f"({X}) => (y) {{y = Squeeze(x)}}"),
    ],
    "RemoveNoOpTranspose": [
        fires(f"({X}) => (y) {{a = Transpose<perm=[0,1]>(x) y = Relu(a)}}", "Relu"),
        spares("(float[4,4] x) => (y) {y = Transpose(x)}"),
    ],
    "RemoveDropout": [
        fires(f"({X}) => (y) {{a, unread = Dropout(x) y = Relu(a)}}", "Relu"),
        spares(f"({X}) => (y) <float r = {{0.5}}, bool t = {{1}}> {{y = Dropout<seed=1>(x, r, t)}}"),
        spares(f"({X}) => (y, mask) {{y, mask = Dropout(x)}}"),
    ],
    "RemoveDeadend": [
        fires(f"({X}, float[4] C) => (y) {{a = Add(x, C) b = Neg(a) y = Relu(x)}}", "Relu"),
        fires(f"({X}, float[4] Unused) => (y) {{y = Relu(x)}}", "Relu"),
        spares(
            f"""({X}, bool c) => (y) {{a = Neg(x) y = If(c) <then_branch = p () => (float[n,4] t) {{t = Relu(a)}},
            else_branch = q () => (float[n,4] e) {{e = Abs(x)}}>}}"""
        ),
    ],
    "RemoveCommonSubexpression": [
        fires(
            f"({X}) => (y) <float c = {{2}}, float d = {{2}}> {{a = Mul(x, c) b = Mul(d, x) y = Add(a, b)}}", "Mul Add"
        ),
        spares(f"({X}) => (y) {{a = Softmax<axis=0>(x) b = Softmax<axis=1>(x) y = Add(a, b)}}"),
        spares(f"({X}) => (y) {{a = RandomNormalLike<seed=1.0>(x) b = RandomNormalLike<seed=1.0>(x) y = Add(a, b)}}"),
    ],
    "RemoveMonotoneBeforeRanking": [
        fires(f"({X}) => (y) {{p = Softmax(x) l = Log(p) y = ArgMax<axis=1>(l)}}", "ArgMax"),
        fires(f"({X}) => (y) <int64[1] k = {{2}}> {{p = Exp(x) unread, y = TopK(p, k)}}", "TopK"),
        spares(f"({X}) => (y) {{p = Softmax<axis=0>(x) y = ArgMax<axis=1>(p)}}"),
        spares(f"({X}) => (y) {{p = Relu(x) y = ArgMax<axis=1>(p)}}"),
        spares(f"({X}) => (y) {{p = Log(x) y = ArgMax<axis=1>(p)}}"),
        spares(f"({X}) => (v, y) <int64[1] k = {{2}}> {{p = Exp(x) v, y = TopK(p, k)}}"),
    ],
}

FUSION = {
    "FuseConsecutiveBatchNorm": [
        fires(f"({IMAGE}, {NORM}) => (y) {{a = {BN}(x, G, H, M, V) y = {BN}<epsilon=0.1>(a, H, M, G, V)}}", BN),
        spares(f"({IMAGE}, {NORM}) => (a, y) {{a = {BN}(x, G, H, M, V) y = {BN}(a, G, H, M, V)}}"),
    ],
    "FuseConsecutiveCast": [
        fires("(int16[4] x) => (y) {a = Cast<to=7>(x) y = Cast<to=1>(a)}", "Cast"),
        fires(f"({X}) => (y) {{a = Cast<to=11>(x) b = Cast<to=1>(a) y = Relu(b)}}", "Relu"),
        spares(f"({X}) => (y) {{a = Cast<to=6>(x) y = Cast<to=1>(a)}}"),
        spares("(int64[4] x) => (y) {a = Cast<to=11>(x) y = Cast<to=7>(a)}"),
    ],
    "FuseConsecutiveConcat": [
        fires(f"({X}, float[n,2] z) => (y) {{a = Concat<axis=1>(x, z) y = Concat<axis=-1>(z, a, x)}}", "Concat"),
        spares(f"({X}) => (y) {{a = Concat<axis=1>(x, x) y = Concat<axis=0>(a, a)}}"),
    ],
    "FuseConsecutiveSlice": [
        fires(
            f"""({IMAGE}) => (y) <int64[1] b = {{1}}, int64[1] e = {{-1}}, int64[1] a = {{2}}>
            {{s = Slice(x, b, e, a) y = Slice(s, b, e, a, a)}}""",
            "Slice",
        ),
        spares(f"({X}) => (y) <int64[1] b = {{1}}, int64[1] e = {{-1}}> {{s = Slice(x, b, e) y = Slice(s, b, e)}}"),
    ],
    "FuseConsecutiveUnsqueeze": [
        fires(f"({X}) => (y) {{a = Unsqueeze<axes=[1]>(x) y = Unsqueeze<axes=[-1,0]>(a)}}", "Unsqueeze", 11),
        spares(f"({X}) => (y) {{a = Unsqueeze<axes=[1]>(x) b = Relu(a) y = Unsqueeze<axes=[0]>(b)}}", 11),
    ],
    "FuseConsecutiveIdempotent": [
        fires(f"({X}) => (y) {{a = Relu(x) b = Relu(a) y = Relu(b)}}", "Relu"),
        spares(f"({X}) => (y) {{a = Neg(x) y = Neg(a)}}"),
        spares(
            f"""({X}) => (y) <float a = {{0}}, float b = {{1}}, float c = {{2}}, float d = {{3}}>
            {{r = Clip(x, a, b) y = Clip(r, c, d)}}"""
        ),
    ],
    "FuseConsecutiveLogSoftmax": [
        fires(f"({IMAGE}) => (y) {{p = Softmax(x) y = Log(p)}}", "LogSoftmax", 11),
        spares(f"({X}) => (p, y) {{p = Softmax(x) y = Log(p)}}"),
    ],
    "FuseConsecutiveReshapeTranspose": [
        fires(
            f"({IMAGE}) => (y) {{a = Transpose<perm=[0,2,3,1]>(x) b = Transpose<perm=[0,3,1,2]>(a) y = Abs(b)}}", "Abs"
        ),
        fires(
            """(float[n,2,3,4] x) => (y) <int64[3] s = {-1,3,4}, int64[4] t = {-1,2,4,3}>
            {a = Reshape(x, s) b = Transpose<perm=[0,2,1]>(a) y = Reshape(b, t)}""",
            "Transpose",
        ),
        fires(
            f"""({IMAGE}) => (y) <int64[3] s = {{-1,6,6}}, int64[2] t = {{0,36}}>
            {{a = Reshape(x, s) y = Reshape(a, t)}}""",
            "Reshape",
        ),
        spares(
            f"""({IMAGE}) => (y) <int64[4] s = {{0,2,2,36}}, int64[4] t = {{0,4,6,6}}>
            {{a = Reshape(x, s) b = Transpose<perm=[0,2,1,3]>(a) y = Reshape(b, t)}}"""  # a channel shuffle
        ),
    ],
    "FuseMultiBranchReshapeTranspose": [
        fires(
            """(float[n,s,12] x) => (y, z) <int64[2] parts = {8,4}, int64[4] t = {0,0,-1,2}>
            {a, b = Split<axis=2>(x, parts) c = Reshape(a, t) d = Reshape(b, t)
            y = Transpose<perm=[0,2,1,3]>(c) z = Transpose<perm=[0,2,1,3]>(d)}""",
            "Reshape Transpose Split",
        ),
        spares(
            f"""({IMAGE}) => (y, z) {{a, b = Split<axis=1, num_outputs=2>(x)
            y = Transpose<perm=[0,2,1,3]>(a) z = Transpose<perm=[0,3,1,2]>(b)}}"""
        ),
    ],
    "FuseUnsqueezeToReduce": [
        fires(
            f"({IMAGE}) => (y) <int64[2] a = {{1,-1}}> {{r = ReduceSum<keepdims=0>(x, a) y = Unsqueeze(r, a)}}",
            "ReduceSum",
        ),
        spares(f"({IMAGE}) => (y) {{r = ReduceSum<keepdims=0, axes=[1]>(x) y = Unsqueeze<axes=[2]>(r)}}", 11),
    ],
    "ComposeErfFormulaIntoGelu": [
        fires(
            f"({X}) => (y) {ERF} {{a = Div(x, r) e = Erf(a) p = Add(e, one) m = Mul(x, p) y = Mul(m, half)}}", "Gelu"
        ),
        fires(
            f"({X}) => (y) {ERF} {{h = Mul(half, x) a = Div(x, r) e = Erf(a) p = Add(one, e) y = Mul(p, h)}}",
            "Gelu",
            13,
        ),
        spares(f"({X}) => (y) {ERF} {{a = Mul(x, r) e = Erf(a) p = Add(e, one) m = Mul(x, p) y = Mul(m, half)}}"),
        spares(
            f"""({X}, float[n,4] z) => (y)
            {ERF} {{a = Div(x, r) e = Erf(a) p = Add(e, one) m = Mul(z, p) y = Mul(m, half)}}"""
        ),
    ],
    "ComposeTanhFormulaIntoGelu": [
        fires(
            f"""({X}) => (y) {TANH} {{c = Pow(x, three) d = Mul(a, c) s = Add(x, d) u = Mul(s, b) t = Tanh(u)
            p = Add(t, one) h = Mul(x, half) y = Mul(h, p)}}""",
            "Gelu",
        ),
        fires(
            f"""({X}) => (y) {TANH} {{c = Mul(x, a) d = Mul(c, x) s = Add(one, d) k = Mul(x, b) u = Mul(k, s)
            t = Tanh(u) p = Add(t, one) h = Mul(p, half) y = Mul(x, h)}}""",
            "Gelu",
        ),
        spares(
            f"""({X}) => (y) {TANH} {{c = Mul(x, x) d = Mul(a, c) s = Add(x, d) u = Mul(s, b) t = Tanh(u)
            p = Add(t, one) h = Mul(x, half) y = Mul(h, p)}}"""
        ),
    ],
    "FuseBNToConv": [
        fires(f"({CONV}, {NORM}) => (y) {{c = Conv(x, W, B) y = {BN}(c, G, H, M, V)}}", "Conv"),
        fires(
            f"({IMAGE}, float[4,2,3,3] W, {NORM}) => (y) {{c = ConvTranspose<group=2>(x, W) y = {BN}(c, G, H, M, V)}}",
            "ConvTranspose",
        ),
        fires(
            f"({CONV}, {NORM}) => (y, z) {{c = Conv(x, W, B) y = {BN}(c, G, H, M, V) z = Conv(x, W, B)}}", "Conv Conv"
        ),
        spares(f"({CONV}, {NORM}) => (c, y) {{c = Conv(x, W, B) y = {BN}(c, G, H, M, V)}}"),
        spares(f"({CONV}, {NORM}) => (y) {{c = Conv(x, W, B) y, m, v = {BN}<training_mode=1>(c, G, H, M, V)}}"),
    ],
    "CommuteBNBeforeLinearOp": [
        fires(f"({X}, float[4,4] W, {NORM}) => (y) {{p = Gemm<transB=1>(x, W) y = {BN}(p, G, H, M, V)}}", "Gemm"),
        fires(
            f"""(float[n,s,3] x, float[3,4] W, {NORM}) => (y)
            {{p = MatMul(x, W) t = Transpose<perm=[0,2,1]>(p) y = {BN}(t, G, H, M, V)}}""",
            "MatMul Add Transpose",
        ),
        fires(
            f"""({X}, float[4,24] W, {NORM}) => (y) <int64[4] s = {{-1,4,2,3}}>
            {{p = MatMul(x, W) r = Reshape(p, s) y = {BN}(r, G, H, M, V)}}""",
            "MatMul Add Reshape",
        ),
        spares(f"(float[n,4,3] x, float[3,4] W, {NORM}) => (y) {{p = MatMul(x, W) y = {BN}(p, G, H, M, V)}}"),
    ],
    "CommuteBNBeforeJoinOp": [
        fires(
            f"""({IMAGE}, float[1,4,1,1] P, float[3,4,1,1] Q, {NORM}) => (y)
            {{a = Conv(x, P) b = Conv(x, Q) j = Concat<axis=1>(a, b) y = {BN}(j, G, H, M, V)}}""",
            "Conv Conv Concat",
        ),
        fires(
            f"({CONV}, {NORM}) => (y) {{a = Conv(x, W) b = Conv(x, W, B) j = Add(a, b) y = {BN}(j, G, H, M, V)}}",
            "Conv Conv Add",
        ),
        spares(f"({CONV}, {NORM}) => (y) {{a = Conv<pads=[1,1,1,1]>(x, W) j = Add(a, x) y = {BN}(j, G, H, M, V)}}"),
    ],
    "ReplaceBatchNormWithConv": [
        fires(f"({IMAGE}, {NORM}) => (y) {{y = {BN}(x, G, H, M, V)}}", "Conv"),
        spares(f"({X}, {NORM}) => (y) {{y = {BN}(x, G, H, M, V)}}"),
    ],
    "FuseMathToConv": [
        fires(f"({CONV}, float[4,1,1] V) => (y) {{c = Conv(x, W) d = Div(c, V) y = Sub(V, d)}}", "Conv"),
        spares(f"({CONV}, float[4] C) => (y) {{c = Conv(x, W) y = Mul(c, C)}}"),  # along the width
        spares(f"({CONV}, float V) => (y) {{c = Conv(x, W) y = Div(V, c)}}"),
    ],
    "FuseMathToLinear": [
        fires(
            f"({IMAGE}, float[6,3] W, float[3] C) => (y) {{p = MatMul(x, W) a = Add(p, C) y = Mul(a, C)}}", "MatMul Add"
        ),
        fires(
            f"({X}, float[3,4] W, float[3] C) => (y) {{p = Gemm<transB=1, beta=2.0>(x, W, C) y = Sub(p, C)}}", "Gemm"
        ),
        spares("(float[3,4] x, float[4,3] W, float[3,1] C) => (y) {p = MatMul(x, W) y = Mul(p, C)}"),
    ],
    "FuseInputScaleToConv": [
        fires(f"({IMAGE}, float[6,2,3,3] W, float[4,1,1] C) => (y) {{s = Mul(x, C) y = Conv<group=2>(s, W)}}", "Conv"),
        fires(f"({CONV}, float[4,1,1] V) => (y) {{s = Div(x, V) y = ConvTranspose(s, W)}}", "ConvTranspose"),
        spares(f"({CONV}, float[4,1,1] C) => (y) {{s = Add(x, C) y = Conv<pads=[1,1,1,1]>(s, W)}}"),
        spares("(float[n,1,6,6] x, float[4,4,3,3] W, float[4,1,1] C) => (y) {s = Mul(x, C) y = Conv(s, W)}"),
    ],
    "FuseAffineInputToLinear": [
        fires(f"({X}, float[4,3] W, float[4] C) => (y) {{s = Mul(x, C) t = Add(s, C) y = MatMul(t, W)}}", "MatMul Add"),
        fires(f"({X}, float[3,4] W, float[4] C) => (y) {{t = Sub(C, x) y = Gemm<transB=1, alpha=3.0>(t, W)}}", "Gemm"),
        spares("(float[4,4] x, float[4,3] W, float[4,1] C) => (y) {s = Mul(x, C) y = MatMul(s, W)}"),
        spares(f"({X}, float[4,3] W) => (y) <float[4] mean = {{0,1e6,0,0}}> {{s = Sub(x, mean) y = MatMul(s, W)}}"),
        spares(  # 17 is the bit pattern of 1e-6
            "(float16[n,4] x, float16[4,3] W) => (y) <float16 tiny = {17}> {s = Mul(x, tiny) y = MatMul(s, W)}"
        ),
    ],
    "FusePadToConv": [
        fires(
            f"""({CONV}) => (y) <int64[4] p = {{1,0,2,3}}, int64[2] a = {{-1,2}}>
            {{w = Pad(x, p, , a) y = Conv<pads=[1,0,0,1]>(w, W)}}""",
            "Conv",
        ),
        spares(f'({CONV}) => (y) <int64[8] p = {{0,0,1,1,0,0,1,1}}> {{w = Pad<mode="reflect">(x, p) y = Conv(w, W)}}'),
        spares(f"({CONV}, float C) => (y) <int64[8] p = {{0,0,1,1,0,0,1,1}}> {{w = Pad(x, p, C) y = Conv(w, W)}}"),
    ],
    "FusePadToPool": [
        fires(
            f"""({IMAGE}) => (y) <int64[8] p = {{0,0,1,1,0,0,1,0}}>
            {{w = Pad(x, p) y = AveragePool<kernel_shape=[3,3]>(w)}}""",
            "AveragePool",
        ),
        fires(
            f"""({IMAGE}) => (y) <int64[8] p = {{0,0,1,1,0,0,1,1}}>
            {{r = Relu(x) w = Pad(r, p) y = MaxPool<kernel_shape=[2,2]>(w)}}""",
            "Relu MaxPool",
        ),
        spares(
            f"({IMAGE}) => (y) <int64[8] p = {{0,0,1,1,0,0,1,1}}> {{w = Pad(x, p) y = MaxPool<kernel_shape=[2,2]>(w)}}"
        ),
        spares(
            f"""({IMAGE}) => (y) <int64[8] p = {{0,0,1,1,0,0,1,1}}>
            {{w = Pad(x, p) y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(w)}}"""
        ),
    ],
    "FuseReluPrefixToClamp": [
        fires(f"({X}) => (y) <float a = {{-2}}, float b = {{-1}}> {{r = Relu(x) y = Clip(r, a, b)}}", "Clip"),
        spares(f"({X}, float low) => (y) {{r = Relu(x) y = Clip(r, low)}}"),
    ],
    "FuseReluPostfixToClamp": [
        fires(f"({X}) => (y) <float a = {{-2}}, float b = {{-1}}> {{c = Clip(x, a, b) y = Relu(c)}}", "Clip"),
        fires(f"({X}) => (y) <float b = {{0.5}}> {{c = Clip(x, , b) y = Relu(c)}}", "Clip"),
        spares(f"({X}) => (c, y) <float b = {{0.5}}> {{c = Clip(x, , b) y = Relu(c)}}"),
    ],
    "FuseQKV": [
        fires(
            """(float[n,s,4] x, float[4,6] Q, float[4,2] K, float[4,2] U, float[2] B) => (q, k, v)
            {q = MatMul(x, Q) p = MatMul(x, K) k = Add(p, B) v = MatMul(x, U)}""",
            "MatMul Add Split",
        ),
        fires(
            f"({X}, float[3,4] Q, float[4,2] K) => (q, k) {{q = Gemm<transB=1>(x, Q) k = Gemm(x, K)}}", "Gemm Split", 11
        ),
        spares(f"({X}, float[4,3] Q, float[4,3] w) => (q, k) {{q = MatMul(x, Q) k = MatMul(x, w)}}"),
    ],
    "FuseSplitConvConcat": [
        fires(
            f"""({IMAGE}, float[3,2,3,3] P, float[3,2,3,3] Q, float[3] B) => (y)
            {{a, b = Split<axis=1, num_outputs=2>(x) c = Conv(a, P) d = Conv(b, Q, B) y = Concat<axis=1>(c, d)}}""",
            "Conv",
        ),
        spares(
            f"""({IMAGE}, float[3,2,3,3] P, float[3,2,3,3] Q) => (y)
            {{a, b = Split<axis=1, num_outputs=2>(x) c = Conv(a, P) d = Conv(b, Q) y = Concat<axis=1>(d, c)}}"""
        ),
    ],
}


def chain(inputs, first, *rest):
    """A run of nodes that combines, and the same run with a value in the middle also read outside."""
    arguments = {BN: ", G, H, M, V", "Relu": ""}
    nodes = f"v0 = {first} " + " ".join(f"v{i + 1} = {op}(v{i}{arguments[op]})" for i, op in enumerate(rest))
    last, leaves = f"v{len(rest)}", " ".join([first.partition("(")[0], *rest])
    return [fires(f"({inputs}) => ({last}) {{{nodes}}}", leaves), spares(f"({inputs}) => (v0, {last}) {{{nodes}}}")]


COMBINATION = {
    "CombineConvRelu": chain(CONV, "Conv(x, W)", "Relu"),
    "CombineConvBN": chain(f"{CONV}, {NORM}", "Conv(x, W)", BN),
    "CombineConvBNRelu": chain(f"{CONV}, {NORM}", "Conv(x, W)", BN, "Relu"),
    "CombineConvTransposeRelu": chain(CONV, "ConvTranspose(x, W)", "Relu"),
    "CombineConvTransposeBN": chain(f"{CONV}, {NORM}", "ConvTranspose(x, W)", BN),
    "CombineConvTransposeBNRelu": chain(f"{CONV}, {NORM}", "ConvTranspose(x, W)", BN, "Relu"),
    "CombineLinearRelu": [
        *chain(f"{X}, float[4,3] W", "Gemm(x, W)", "Relu"),
        fires(
            f"({X}, float[4,3] W, float[3] B) => (y) {{p = MatMul(x, W) a = Add(p, B) y = Relu(a)}}", "MatMul Add Relu"
        ),
    ],
    "CombineAddRelu": chain(f"{X}, float[n,4] z", "Add(x, z)", "Relu"),
    "CombineMulRelu": chain(f"{X}, float[n,4] z", "Mul(x, z)", "Relu"),
    "CombineSDPA": [
        fires(
            f"""({QKV}, float[s,s] m, float V) => (y)
            {{{SCORES} a = Div(p, V) b = Add(m, a) w = Softmax(b) y = MatMul(w, v)}}""",
            "Transpose MatMul Div Add Softmax MatMul",
        ),
        spares(f"({QKV}) => (y) {{{SCORES} w = Softmax<axis=2>(p) y = MatMul(w, v)}}"),
    ],
}

CASES = NORMAL_FORMS | FOLDING | FUSION | COMBINATION
