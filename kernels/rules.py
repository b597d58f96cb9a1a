"""The quantization rules, as register arithmetic. `fastbin.ops.rules` describes them."""

import triton
import triton.language as tl

GRID_COLUMNS = tl.constexpr(7)
SCALE, ZERO, LOW, HIGH, SHARPNESS, GAIN, SHIFT = map(tl.constexpr, range(GRID_COLUMNS.value))
# Near 1.5 * 2^23 a float32 has no bits for a fraction, and its lowest bits count whole numbers.
_NO_FRACTION = tl.constexpr(12582912.0)
_NO_FRACTION_BITS = tl.constexpr(0x4B400000)


@triton.jit
def round_to_even(x: tl.tensor) -> tl.tensor:
    """Exact below 2^22, on every target."""
    return (x + _NO_FRACTION) - _NO_FRACTION


@triton.jit
def to_codes(levels: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """int8(levels + zero). A conversion instruction would run at an eighth of the rate of this addition."""
    return (levels + (zero + _NO_FRACTION)).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def to_levels(codes: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """float(codes) - zero, likewise."""
    return (codes.to(tl.int32) + _NO_FRACTION_BITS).to(tl.float32, bitcast=True) - (zero + _NO_FRACTION)


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x >= 0, 1.0, -1.0)


@triton.jit
def read_grid(grid: tl.tensor, channels: tl.tensor, valid: tl.tensor, PER_CHANNEL: tl.constexpr) -> tl.tuple:
    """Scale, zero, low, high, sharpness, gain and shift; loads that go unused are compiled away."""
    row = grid + tl.where(valid, channels, 0) * GRID_COLUMNS if PER_CHANNEL else grid
    return (
        tl.load(row + SCALE),
        tl.load(row + ZERO),
        tl.load(row + LOW),
        tl.load(row + HIGH),
        tl.load(row + SHARPNESS),
        tl.load(row + GAIN),
        tl.load(row + SHIFT),
    )


@triton.jit
def surrogate(x: tl.tensor, sharpness: tl.tensor, gain: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    """What stands in for the derivative of sign."""
    magnitude = tl.abs(x)
    if RULE == "sign_clip":
        slope = tl.where(magnitude <= 1, 1.0, 0.0)
    elif RULE == "sign_poly" or RULE == "sign_shifted":
        slope = tl.maximum(2 - 2 * magnitude, 0.0)
    elif RULE == "sign_ede":
        decay = tl.exp2((-2.8853900817779268 * sharpness) * magnitude)  # exp(-2 t |x|)
        root = tl.rsqrt(1 + decay)
        slope = (4 * gain * sharpness) * decay * (root * root) * (root * root)
    elif RULE == "sign_rbnn":
        slope = tl.maximum(gain * sharpness * (1.4142135623730951 - sharpness * magnitude), 0.0)
    else:
        tl.static_assert(RULE == "sign_identity")
        slope = tl.full(x.shape, 1.0, tl.float32)
    return slope


@triton.jit
def quantize(x: tl.tensor, grid: tl.tuple, RULE: tl.constexpr, IS_SIGN: tl.constexpr) -> tl.tuple:
    """The codes less the zero point, as floats; where the gradient passes; and x in steps of the scale."""
    scale, zero, low, high, _, _, shift = grid
    if IS_SIGN:
        steps = x + shift if RULE == "sign_shifted" else x
        levels = sign(steps)
        passes = tl.abs(steps) <= (1.0 if RULE == "sign_clip" else float("inf"))
    else:
        # Plain division is approximate on a GPU, and codes must not depend on the backend.
        steps = x * tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
        lowest, highest = low - zero, high - zero
        # Clamping first keeps the product from being fused into the rounding, which would move ties.
        if RULE == "round":
            rounded = round_to_even(tl.minimum(tl.maximum(steps, lowest - 1), highest + 1))
            levels = tl.minimum(tl.maximum(rounded, lowest), highest)
            passes = levels == rounded
        else:
            clamped = tl.minimum(tl.maximum(steps, lowest), highest)
            levels = round_to_even(clamped)
            if RULE == "round_closed" or RULE == "round_pact":
                passes = clamped == steps
            else:
                passes = (steps > lowest) & (steps < highest)
        takes_sign = high - low == 2  # the bounds are -1 and 1
        levels = tl.where(takes_sign, sign(x), levels)
    return levels, passes, steps


@triton.jit
def gradients_from_input(
    upstream: tl.tensor, x: tl.tensor, grid: tl.tuple, RULE: tl.constexpr, IS_SIGN: tl.constexpr
) -> tl.tuple:
    """The gradient of x, and each element's share of the gradient of a learned scale or shift."""
    _, zero, low, high, sharpness, gain, shift = grid
    if IS_SIGN:
        gradient = upstream * surrogate(x + shift if RULE == "sign_shifted" else x, sharpness, gain, RULE)
        learned = gradient
    else:
        levels, passes, steps = quantize(x, grid, RULE, IS_SIGN)
        gradient = tl.where(passes, upstream, 0.0)
        if RULE == "round_lsq":
            learned = upstream * (levels - tl.where(passes, steps, 0.0))
        else:
            learned = tl.where((steps >= high - zero) | (steps < low - zero), upstream * levels, 0.0)
    return gradient, learned
