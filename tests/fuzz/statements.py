"""What programs are made of. Each template is a line of Python, with blanks that `blanks.py` fills and explains.

A template may fail on the operands that it gets: it is then not used. But where it runs, PyTorch must define its
result. So a write never has repeated indices unless it accumulates, `topk` and its like give neither indices nor
gradients, and floats are brought into range before they become integers.
"""


def templates(text):
    return [line.strip() for line in text.strip().splitlines()]


def _methods(names):
    return [f"{{x}}.{name}()" for name in names.split()]


VIEWS = templates("""
    {x}[{at}{k}:]
    {x}[{at}:-{k}]
    {x}[{at}1:-1]
    {x}[{at}{b}::2]
    {x}[{at}{k}::3]
    {x}[{at}:{k}]
    {x}[{at}-{k}:]
    {x}[{at}{x}.shape[{d}] // 2:]
    {x}.select({d}, {j})
    {x}.transpose({d}, {e})
    {x}.movedim({d}, {e})
    {x}.unsqueeze({d})
    {x}.flatten()
    {x}.flatten({d})
    {x}.reshape(-1, {k})
    {x}.reshape({x}.shape[::-1])
    {x}.unflatten({d}, (2, -1))
    {x}.diagonal({j}, {d}, {e})
    {x}.unfold({d}, 2, {k})
    {x}.expand(2, *{x}.shape)
    {x}.chunk(2, {d})[{b}]
    {x}.detach()
""")

MOVES = templates("""
    {x}.clone()
    {x}.contiguous()
    {x}.flip({d})
    {x}.roll({j}, {d})
    {x}.repeat_interleave(2, {d})
    {x}.repeat(2, *[1] * ({x}.dim() - 1))
    {x}.tril({j})
    {x}.triu({j})
    torch.cat([{x}, {s}], {d})
    torch.cat([{x}[{at}1:], {s}[{at}:1]], {d})
    torch.stack([{x}, {s}], {d})
    F.pad({x}, ({k}, {j}), value={c})
    F.pad({x}, (1, 1), mode="reflect")
    {x}[{at}{i}]
    {x}[{at}{u}]
    {x}[{at}{i} - {x}.shape[{d}]]
    {x}.index_select({d}, {i})
    {x}.gather({d}, {g})
    F.embedding({i0}, {x})
    {x}[{m}]
    {x}.masked_fill({m}, {c})
    {x}.masked_fill({m}, -inf)
    torch.where({m}, {x}, {y})
    torch.where({x} > {y}, {x}, {c})
    torch.full_like({x}, {c})
    torch.zeros_like({x})
    torch.ones_like({x})
    torch.arange({x}.shape[-1], device={x}.device)
""")

ARITHMETIC = templates("""
    {x} + {y}
    {x} - {y}
    {x} * {y}
    {x} / {y}
    {x} + {c}
    {x} - {c}
    {c} - {x}
    {x} * {c}
    {x} / {c}
    {c} / {x}
    {x} * {m}
    {x} + {c} - {c}
    {x} * {c} * {c2}
    {x} / {c} / {c2}
    {x} / {y} / {y}
    {x} / ({y} / {s})
    {x} * {y} + {s}
    {x} * {x} - {s} * {s}
    torch.add({x}, {y}, alpha={k})
    torch.addcmul({x}, {y}, {s}, value={c})
    torch.addcdiv({x}, {y}, {s}, value={c})
    torch.lerp({x}, {s}, 0.3)
    {x} % {n}
    {x} // {n}
    {x}.fmod({n})
    {x}.div({n}, rounding_mode="trunc")
    torch.maximum({x}, {y})
    torch.minimum({x}, {y})
    {x}.clamp(min={c})
    {x}.clamp(max={c})
    {x}.clamp(-1, 1)
    {x} > {y}
    {x} == {y}
    {x} != {y}
    {x} <= {c}
    {x} == {c}
    {x} & {y}
    {x} ^ {y}
    {x}.to({t})
    {x}.to({t}).to({x}.dtype)
    {x}.nan_to_num(0.0).clamp(-100, 100).to({z})
    {x}.bool()
""")

FUNCTIONS = _methods("""
    abs neg sign floor ceil round trunc frac square reciprocal sqrt rsqrt exp exp2 expm1 log log2 log1p sin cos atan
    asinh sinh cosh tanh sigmoid erf erfc relu isnan isinf isfinite logical_not nan_to_num
""") + templates("""
    {x} ** {p}
    {x}.abs() ** {y}
    2 ** {x}
    {x}.abs().sqrt()
    {x}.abs().log()
    torch.atan2({x}, {y})
    torch.hypot({x}, {y})
    torch.logaddexp({x}, {s})
    torch.xlogy({x}, {y})
    F.gelu({x})
    F.gelu({x}, approximate="tanh")
    F.silu({x})
    F.mish({x})
    F.elu({x})
    F.softplus({x})
    F.logsigmoid({x})
    F.leaky_relu({x}, 0.1)
    F.hardtanh({x})
    F.hardswish({x})
""")

# Pairs that algebra would cancel, and guards that users write.
FORMULAS = templates("""
    {x}.exp().log()
    {x}.log().exp()
    {x}.square().sqrt()
    {x}.sqrt().square()
    {x}.exp() * {y}.exp()
    {x}.exp() / {y}.exp()
    {x} / {y}.exp()
    {x} / {y}.sqrt()
    {x} / {y}.rsqrt()
    {x} / {y} ** {p}
    ({x} ** {p}).log()
    ({x} ** {p}) ** {p}
    {x}.sqrt().log()
    {x}.reciprocal().rsqrt()
    ({x} * {x} - {s} * {s}).sqrt()
    ({x} * {c} - {s} * {c}).sqrt()
    (1 - {x}.sigmoid() + 1e-8).log()
    ({x}.relu() + {guard}).log()
    {x}.clamp(min={guard}).log()
    {x} / ({y}.abs() + {guard})
    ({x} / {n}).floor()
    ({x} - {x}.amin({d}, keepdim=True)).sqrt()
    ({x} - {x}.amin()) / ({x}.amax() - {x}.amin())
    {x} / {x}.sum({d}, keepdim=True)
    ({x} * {c}).sum({d})
    ({x} * {m}).sum({d})
    ({x} == {x}.amax({d}, keepdim=True)).sum({d})
    ({x}.masked_fill({m}, torch.finfo({x}.dtype).min) * 0.3).softmax({d})
    ({x} * {c}).softmax({d})
    ({x} * {c}).logsumexp({d})
""")

REDUCTIONS = _methods("sum mean amax min argmax any all count_nonzero") + templates("""
    {x}.sum({d}, keepdim={keep})
    {x}.sum(({d}, {e}))
    {x}.nansum({d})
    {x}.mean({d}, keepdim={keep})
    {x}.clamp(-2, 2).prod({d})
    {x}.amax({d}, keepdim={keep})
    {x}.amin({d}, keepdim={keep})
    {x}.max({d})[{b}]
    {x}.min({d})[{b}]
    {x}.argmax({d})
    {x}.argmin({d})
    {x}.any({d})
    {x}.var({d}, keepdim={keep})
    {x}.std({d}, correction={b})
    {x}.logsumexp({d})
    torch.linalg.vector_norm({x}, {order}, {d})
    {x}.cumsum({d})
    {x}.clamp(-2, 2).cumprod({d})
    {x}.cummax({d})[{b}]
    {x}.logcumsumexp({d})
    {x}.diff(dim={d})
""")

SORTS = templates("""
    {x}.sort(dim={d}, stable=True, descending={keep})[{b}]
    {x}.argsort(dim={d}, stable=True, descending={keep})
    {s}.gather({d}, {x}.argsort(dim={d}, stable=True))
    {x}.detach().topk({k}, {d}, largest={keep}).values
    {x}.detach().kthvalue({k}, {d}).values
    {x}.detach().median({d}).values
    torch.searchsorted({x}.nan_to_num().sort(stable=True).values, {s}.nan_to_num(), right={keep})
""")

LAYERS = templates("""
    {x}.softmax({d})
    {x}.log_softmax({d})
    {x}.masked_fill({m}, -inf).softmax({d})
    {x} @ {w}
    {x} @ {s}.mT
    F.linear({x}, {w}.T, {w}[0])
    F.layer_norm({x}, {x}.shape[-1:])
    F.layer_norm({x}, {x}.shape[-1:], {r}, {r})
    F.rms_norm({x}, {x}.shape[-1:], {r})
    F.normalize({x}, dim={d})
    F.cross_entropy({x}, {labels})
    F.mse_loss({x}, {s})
    F.binary_cross_entropy_with_logits({x}, {s}.detach().sigmoid())
    F.avg_pool1d({x}, 2, {k})
    F.max_pool1d({x}.detach(), 2, {k})
""")

ATTENTION = templates("""
    F.scaled_dot_product_attention({x}[{heads}], {s}[{heads}], {s2}[{heads}])
    F.scaled_dot_product_attention({x}[{heads}], {s}[{heads}], {s2}[{heads}], is_causal=True)
    F.scaled_dot_product_attention({x}[{heads}], {s}[{heads}], {s2}[{heads}], {visible})
    F.scaled_dot_product_attention({x}[{heads}], {s}[{heads}], {s2}[{heads}], {bias}, scale=0.3)
    F.scaled_dot_product_attention({x}[{heads}][..., -1:, :], {s}[{heads}], {s2}[{heads}])
    ({x} @ {s}.mT * 0.3).masked_fill(~{visible}, torch.finfo({x}.dtype).min).softmax(-1) @ {s2}
""")

SCATTERS = templates("""
    {x}.scatter({d}, {q}, {s})
    {x}.scatter({d}, {q}, {c})
    {x}.scatter_add({d}, {g}, {s})
    {x}.scatter_reduce({d}, {g}, {s}, {reduce}, include_self={keep})
    {x}.index_add({d}, {i}, {s}.index_select({d}, {i}))
    {x}.index_copy({d}, {u}, {s}[{at}:len({u})])
    {x}.index_fill({d}, {i}, {c})
    {x}.masked_scatter({m}, {s})
    {x}.slice_scatter({s}[{at}:-1], {d}, 1)
    {x}.select_scatter({s}.select({d}, 0), {d}, {j})
""")

# The target is named first. An operand that shares memory with it is cloned, or the write would be undefined.
WRITES = _methods("neg_ abs_ relu_ zero_ sigmoid_ tanh_ floor_ tril_") + templates("""
    {x} += {y}
    {x} -= {y}
    {x} *= {y}
    {x} /= {y}
    {x} *= {x}
    {x} += {c}
    {x} *= {c}
    {x} /= {c}
    {x}.copy_({y})
    {x}.fill_({c})
    {x}.clamp_(min={c})
    {x}.lerp_({s}, 0.1)
    {x}.addcmul_({y}, {s}, value={c})
    {x}.masked_fill_({m}, {c})
    {x}.masked_scatter_({m}, {s})
    {x}.cumsum_({d})
    {x}.expand(2, *{x}.shape).masked_fill_({m}, {c})
    torch.arange(out={x}[..., 1:3], end={x}[..., 1:3].numel())
    torch.mul(out={x}, input={s}, other={y})
    {x}[{at}{j}] = {c}
    {x}[{at}{k}:] = {s}[{at}{k}:]
    {x}[{at}{i}] = {c}
    {x}[{at}{u}] = {s}[{at}:len({u})]
    {x}[{at}{u}] += {c}
    {x}[{m}] = {c}
    {x}.index_put_(({i0},), {s}[{i0}], accumulate=True)
    {x}.index_add_({d}, {i}, {s}.index_select({d}, {i}))
    {x}.index_copy_({d}, {u}, {s}[{at}:len({u})])
    {x}.scatter_({d}, {q}, {s})
    {x}.scatter_add_({d}, {g}, {s})
""")

# Writes that read another part of their target.
SHIFTS = templates("""
    {x}[{at}{k}:] = {x}[{at}:-{k}].clone()
    {x}[{at}:-{k}] = {x}[{at}{k}:].clone()
    {x}[{at}1:] += {x}[{at}:-1].clone()
    {x}[{at}1:] = {x}[{at}:-1] * {c}
    {x}[{at}1:-1] = ({x}[{at}:-2] + {x}[{at}2:]) / 2
    {x}[{at}1:] = {x}[{at}1:].flip({d})
    {x}[{at}:2] = {x}[{at}:2].roll(1, {e})
    {x}[{at}1::2] = {x}[{at}:-1:2].clone()
    {x}[{at}0] = {x}[{at}-1].clone()
    {x}[{at}1:] -= {x}[{at}:1].clone()
    {x}[{at}1:] -= {x}.amax({d}, keepdim=True)
    {x}[{at}1:] = {x}[{at}{i}][{at}:1]
    {x}[1:, 1:] = {x}[:-1, :-1].clone()
    {x}[:2, :2] = {x}[:2, :2].transpose(0, 1).clone()
    {x}.copy_({x}.flip({d}))
    {x}.copy_({x}.roll({j}, {d}))
    {x}.copy_({x}.transpose({d}, {e}).clone())
    {x}.copy_({x}.gather({d}, {g}))
    {x}[{at}{u}] = {x}[{at}{u}.flip(0)]
    {x}[{at}{u}] = {x}[{at}:len({u})].clone()
    {x}.scatter_({d}, {q}, {x}.clone())
    {x}.scatter_add_({d}, {g}, {x}.flip({e}))
    {x}.index_add_({d}, {i}, {x}.index_select({d}, {i}.flip(0)))
""")

# Ends a launch, so that the next one starts from buffers, which it may be donated or find padded.
READS = ["{x}.cpu()"]

# Exact functions of a tensor `y`, which show whether each of its readers gets the same value.
REREADS = templates("""
    y - y.amin()
    y.amax(-1, keepdim=True) - y
    y - y.flip(-1)
    y + y.roll(1, 0)
    1 - y
    y.double()
    y == y.amax()
""")
