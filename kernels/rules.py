"""The quantization rules, as register arithmetic. `fastbin.ops.rules` describes them."""

import triton
import triton.language as tl

GRID_COLUMNS = tl.constexpr(7)


@triton.jit
def round_to_even(x):
    """Exact below 2^22. Adding 1.5 * 2^23 leaves no bits for a fraction, on every target."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def sign(x):
    return tl.where(x >= 0, 1.0, -1.0)


@triton.jit
def read_grid(grid, channels, valid, PER_CHANNEL: tl.constexpr):
    """Scale, zero, low, high, sharpness, gain and shift; loads that go unused are compiled away."""
    if PER_CHANNEL:
        row = grid + tl.where(valid, channels, 0) * GRID_COLUMNS
    else:
        row = grid
    return (
        tl.load(row),
        tl.load(row + 1),
        tl.load(row + 2),
        tl.load(row + 3),
        tl.load(row + 4),
        tl.load(row + 5),
        tl.load(row + 6),
    )


@triton.jit
def surrogate(x, sharpness, gain, RULE: tl.constexpr):
    """What stands in for the derivative of sign."""
    magnitude = tl.abs(x)
    if RULE == "sign_clip":
        slope = tl.where(magnitude <= 1, 1.0, 0.0)
    elif RULE == "sign_poly" or RULE == "sign_shifted":
        slope = tl.maximum(2 - 2 * magnitude, 0.0)
    elif RULE == "sign_ede":
        decay = tl.exp(-2 * sharpness * magnitude)
        slope = gain * sharpness * 4 * decay / ((1 + decay) * (1 + decay))
    elif RULE == "sign_rbnn":
        slope = tl.maximum(gain * sharpness * (1.4142135623730951 - sharpness * magnitude), 0.0)
    else:
        tl.static_assert(RULE == "sign_identity")
        slope = tl.full(x.shape, 1.0, tl.float32)
    return slope


@triton.jit
def quantize(x, grid, RULE: tl.constexpr, IS_SIGN: tl.constexpr):
    """The codes (as floats), where the gradient passes, and x in steps of the scale."""
    scale, zero, low, high, _, _, shift = grid
    if IS_SIGN:
        steps = x + shift
        codes = sign(steps)
        passes = surrogate(steps, 1.0, 1.0, RULE) > 0
    else:
        # Plain division is approximate on a GPU, and codes must not depend on the backend.
        steps = tl.div_rn(x, tl.broadcast_to(scale, x.shape))
        rounded = round_to_even(steps) + zero
        codes = tl.where(high - low == 2, sign(x), tl.minimum(tl.maximum(rounded, low), high))
        if RULE == "round":
            passes = (rounded >= low) & (rounded <= high)
        elif RULE == "round_closed" or RULE == "round_pact":
            passes = (steps >= low - zero) & (steps <= high - zero)
        else:
            passes = (steps > low - zero) & (steps < high - zero)
    return codes, passes, steps


@triton.jit
def gradients_from_input(upstream, x, grid, RULE: tl.constexpr, IS_SIGN: tl.constexpr):
    """The gradient of x, and each element's share of the gradient of a learned scale or shift."""
    _, zero, low, high, sharpness, gain, shift = grid
    if IS_SIGN:
        gradient = upstream * surrogate(x + shift, sharpness, gain, RULE)
        learned = gradient
    else:
        codes, passes, steps = quantize(x, grid, RULE, IS_SIGN)
        gradient = tl.where(passes, upstream, 0.0)
        if RULE == "round_lsq":
            learned = upstream * (codes - zero - tl.where(passes, steps, 0.0))
        else:
            learned = tl.where((steps >= high - zero) | (steps < low - zero), upstream * (codes - zero), 0.0)
    return gradient, learned
