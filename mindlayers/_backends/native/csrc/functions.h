/* Exponentials and their relatives, to within a few units in the last place. NaN gives NaN. */

#define ROUNDER 12582912.f /* adding this rounds a small float to a whole number, in its low bits */

INLINE vf nearest_whole(vf x) { return (x + ROUNDER) - ROUNDER; }

/* Round to the nearest bfloat16, with ties to even. A NaN is truncated, as rounding could turn it
 * into infinity. */
INLINE vf rounded_to_bfloat16(vf x) {
    const vu bits = (vu)x, cut = bits & 0xffff0000;
    return choose(x != x, (vf)(cut | ((vu)(cut != bits) & 0x400000)),
                  (vf)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000));
}

/* Split x into n * log(2) + r, and give exp(r) - 1. The low bits of `shifted` hold n. */
INLINE vf exp_remainder(vf x, vf *shifted) {
    *shifted = x * 1.44269504f + ROUNDER;
    const vf n = *shifted - ROUNDER, r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
    const vf high = (r * 1.38982351e-3f + 8.36604258e-3f) * r + 4.16668541e-2f;
    return ((high * r + 1.66665487e-1f) * r + 0.5f) * (r * r) + r;
}

/* 2^n for n from -126 to 127, and 0 for -127. */
INLINE vf power_of_two(vu n) { return (vf)((n + 127) << 23); }

INLINE vf vexp(vf x) {
    vf shifted;
    const vf p = exp_remainder(vmin(splat(89), vmax(splat(-104), x)), &shifted) + 1.f;
#if VL == 16
    return _mm512_scalef_ps(p, shifted - ROUNDER);
#else
    const vi n = (vi)((vu)shifted - (vu)splat(ROUNDER)), half = n >> 1;
    return p * power_of_two((vu)half) * power_of_two((vu)n - (vu)half);
#endif
}

/* exp(x) for x up to 0. A result that would be subnormal, and so slow to multiply, is 0. */
INLINE vf exp_of_negative(vf x) {
    vf shifted;
    const vf p = exp_remainder(vmax(splat(-88), x), &shifted), scale = power_of_two((vu)shifted);
    return p * scale + scale;
}

INLINE vf vsigmoid(vf x) { return 1.f / (1.f + vexp(-x)); }

INLINE vf vtanh(vf x) {
    vf shifted;
    const vf p = exp_remainder(2.f * vmin(splat(10), vabs(x)), &shifted);
    const vf scale = power_of_two((vu)shifted), excess = p * scale + (scale - 1.f);
    return (vf)((vu)(excess / (excess + 2.f)) | ((vu)x & 0x80000000));
}

INLINE vf vlog(vf x) {
    const vi is_small = x < FLT_MIN;
    const vu bits = (vu)choose(is_small, x * 0x1p23f, x) - 0x3f3504f3; /* the bits of sqrt(1 / 2) */
    const vf n = to_floats(((vi)bits >> 23) - (is_small & 23));
    const vf f = (vf)((bits & 0x7fffff) + 0x3f3504f3) - 1.f, s = f / (f + 2.f), t = s * s;
    const vf series = (((t * (2.f / 9) + 2.f / 7) * t + 2.f / 5) * t + 2.f / 3) * t;
    const vf y = n * 0.693359375f + (f - (s * (f - series) + n * 2.12194440e-4f));
    const vf special = choose(x == 0, splat(-INFINITY), choose(x > 0, x, splat(NAN)));
    return choose((x > 0) & (x < INFINITY), y, special);
}

INLINE vf vlog1p(vf x) {
    const vf sum = 1.f + x;
    return vlog(sum) + only((sum > 0) & (sum < INFINITY), (x - (sum - 1.f)) / sum);
}

/* The chance that a standard normal value is above t, for t from 0 to 6. It is 2 to the power of a
 * polynomial, which needs no division. Its error is below 2e-7. */
INLINE vf normal_tail(vf t) {
    vf p = (2.833821922e-05f * t - 7.270521167e-04f) * t + 7.940062339e-03f;
    p = (((p * t - 5.319076827e-02f) * t - 4.589392030e-01f) * t - 1.151145860f) * t
        - 9.999988563e-01f;
    const vf shifted = p + ROUNDER, f = p - (shifted - ROUNDER);
    vf power = (1.326474226e-03f * f + 9.671517976e-03f) * f + 5.550733757e-02f;
    power = ((power * f + 2.402224200e-01f) * f + 6.931469776e-01f) * f + 1.f;
    return power * power_of_two((vu)shifted);
}

INLINE vf vgelu(vf x) {
    const vf t = only(vabs(x) < 6, vabs(x));
    return vmax(splat(0), x) - t * normal_tail(t);
}

INLINE vf gelu_slope(vf x) {
    const vf t = vmin(splat(6), vabs(x));
    const vf below = normal_tail(t) - t * 0.398942280f * exp_of_negative(-0.5f * t * t);
    const vf flat_far_out = choose(t == 6, splat(0), below);
    return choose(x > 0, 1.f - flat_far_out, flat_far_out);
}
