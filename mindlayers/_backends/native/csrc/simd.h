/* All that depends on the instruction set. The kernels use only these helpers and the vector
 * extensions of GCC and Clang, so one source serves SSE2, AVX2, AVX-512 and NEON. */
#pragma once
#include <float.h>
#include <math.h>

#include "engine.h"

#if defined(__AVX512F__)
#define VL 16
#define X86(name) _mm512_##name
#elif defined(__AVX2__)
#define VL 8
#define X86(name) _mm256_##name
#elif defined(__SSE2__)
#define VL 4
#define X86(name) _mm_##name
#elif defined(__aarch64__)
#define VL 4
#include <arm_neon.h>
#else
#error "The compiled engine has been tested on x86-64 and 64-bit ARM only."
#endif
#ifdef X86
#include <immintrin.h>
#endif
#if VL == 16 || defined(__aarch64__)
#define MANY_REGISTERS 1 /* 32 vectors, and not 16 */
#else
#define MANY_REGISTERS 0
#endif

#define NOINLINE static __attribute__((noinline))

typedef float vf __attribute__((vector_size(4 * VL)));
typedef float four __attribute__((vector_size(16)));
typedef int32_t vi __attribute__((vector_size(4 * VL)));
typedef uint32_t vu __attribute__((vector_size(4 * VL)));
typedef int16_t vs __attribute__((vector_size(4 * VL)));
typedef double vd __attribute__((vector_size(4 * VL)));

#if VL == 16
#define LANES 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
#define ZIP_LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define ZIP_HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif VL == 8
#define LANES 0, 1, 2, 3, 4, 5, 6, 7
#define ZIP_LOW 0, 8, 1, 9, 2, 10, 3, 11
#define ZIP_HIGH 4, 12, 5, 13, 6, 14, 7, 15
#else
#define LANES 0, 1, 2, 3
#define ZIP_LOW 0, 4, 1, 5
#define ZIP_HIGH 2, 6, 3, 7
#endif
#ifdef __clang__
#define SHUFFLE(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define SHUFFLE(a, b, lanes) __builtin_shuffle(a, b, (vi){lanes})
#endif

INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vi splat_int(int32_t x) { return x + (vi){0}; }
INLINE vi lanes(void) { return (vi){LANES}; }
/* Loads and stores use this type and not memcpy, so the compiler knows that a store changes no size
 * or pointer. */
typedef vf unaligned __attribute__((aligned(4)));
INLINE vf load(const float *p) { return *(const unaligned *)p; }
INLINE void store(float *p, vf v) { *(unaligned *)p = v; }
INLINE vu load_words(const uint32_t *p) {
    vu v;
    memcpy(&v, p, sizeof v);
    return v;
}
INLINE void store_words(uint32_t *p, vu v) { memcpy(p, &v, sizeof v); }
INLINE vf choose(vi mask, vf a, vf b) { return (vf)((mask & (vi)a) | (~mask & (vi)b)); }
INLINE vf only(vi mask, vf a) { return (vf)(mask & (vi)a); }
INLINE vf vabs(vf x) { return (vf)((vi)x & 0x7fffffff); }
INLINE vf to_floats(vi x) { return __builtin_convertvector(x, vf); }
INLINE vi to_ints(vf x) { return __builtin_convertvector(x, vi); }

/* vmax and vmin give their second argument if either is NaN. Pass the data second to keep its
 * NaNs. */
#ifdef X86
INLINE vf vmax(vf a, vf b) { return X86(max_ps)(a, b); }
INLINE vf vmin(vf a, vf b) { return X86(min_ps)(a, b); }
INLINE vf vsqrt(vf a) { return X86(sqrt_ps)(a); }
#else
INLINE vf vmax(vf a, vf b) { return choose(a > b, a, b); }
INLINE vf vmin(vf a, vf b) { return choose(a < b, a, b); }
INLINE vf vsqrt(vf a) { return vsqrtq_f32(a); }
#endif
/* These give NaN if either argument is NaN, as NumPy's do. */
INLINE vf maximum(vf a, vf b) { return choose(a != a, a, vmax(a, b)); }
INLINE vf minimum(vf a, vf b) { return choose(a != a, a, vmin(a, b)); }

/* Load or store only the first n lanes, at the end of a row. Memory beyond them is not touched. */
#if VL == 16 && !defined(CHECKED_MEMORY)
INLINE vf load_few(const float *p, idx n, float fill) {
    return _mm512_mask_loadu_ps(splat(fill), (1u << n) - 1, p);
}
INLINE void store_few(float *p, vf v, idx n) { _mm512_mask_storeu_ps(p, (1u << n) - 1, v); }
#elif VL == 8 && !defined(CHECKED_MEMORY)
INLINE vf load_few(const float *p, idx n, float fill) {
    const vi mask = lanes() < (int32_t)n;
    return choose(mask, _mm256_maskload_ps(p, (__m256i)mask), splat(fill));
}
INLINE void store_few(float *p, vf v, idx n) {
    _mm256_maskstore_ps(p, (__m256i)(lanes() < (int32_t)n), v);
}
#else
NOINLINE vf load_few(const float *p, idx n, float fill) {
    vf v = splat(fill);
    for (idx i = 0; i < n; i++) v[i] = p[i];
    return v;
}
NOINLINE void store_few(float *p, vf v, idx n) {
    for (idx i = 0; i < n; i++) p[i] = v[i];
}
#endif
INLINE vf load_or(const float *p, idx n, float fill) {
    return n >= VL ? load(p) : load_few(p, n, fill);
}
INLINE vf load_part(const float *p, idx n) { return load_or(p, n, 0); }
INLINE void store_part(float *p, vf v, idx n) { n >= VL ? store(p, v) : store_few(p, v, n); }

/* Run the body for each vector of a row of n values. In the body, `j` is the vector's offset and
 * `left` is its number of lanes. `left` is a constant in the main loop, so load_part and store_part
 * cost nothing there. */
#define EACH_VECTOR(n, ...) \
    do { \
        idx j = 0; \
        const idx row_end = (n); \
        for (; j + VL <= row_end; j += VL) { \
            const idx left = VL; \
            (void)left; \
            __VA_ARGS__; \
        } \
        if (j < row_end) { \
            const idx left = (row_end - j) & (VL - 1); \
            (void)left; \
            __VA_ARGS__; \
        } \
    } while (0)

/* Define a function that loads narrow values and widens each to a lane. */
#define NARROW(name, type, widening) \
    INLINE vi name(const void *p, idx n) { \
        typedef type narrow __attribute__((vector_size(sizeof(type) * VL))); \
        narrow v = {0}; \
        if (n >= VL) memcpy(&v, p, sizeof v); \
        else memcpy(&v, p, n * sizeof(type)); \
        return (vi)(widening); \
    }
#if VL == 16
NARROW(load_int8, int8_t, _mm512_cvtepi8_epi32((__m128i)v))
NARROW(load_uint8, uint8_t, _mm512_cvtepu8_epi32((__m128i)v))
NARROW(load_uint16, uint16_t, _mm512_cvtepu16_epi32((__m256i)v))
NARROW(load_half_bits, uint16_t, _mm512_cvtph_ps((__m256i)v))
#elif VL == 8
NARROW(load_int8, int8_t, _mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)v)))
NARROW(load_uint8, uint8_t, _mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)v)))
NARROW(load_uint16, uint16_t, _mm256_cvtepu16_epi32((__m128i)v))
NARROW(load_half_bits, uint16_t, _mm256_cvtph_ps((__m128i)v))
#else
NARROW(load_int8, int8_t, __builtin_convertvector(v, vi))
NARROW(load_uint8, uint8_t, __builtin_convertvector(v, vi))
NARROW(load_uint16, uint16_t, __builtin_convertvector(v, vi))
#ifdef X86
INLINE vi load_half_bits(const void *p, idx n) {
    const vu bits = (vu)load_uint16(p, n), size = (bits & 0x7fff) << 13;
    const vf finite = (vf)size * 0x1p112f;
    return (vi)choose(size >= 0x0f800000, (vf)(size | 0x7f800000), finite)
           | (vi)((bits & 0x8000) << 16);
}
#else
NARROW(load_half_bits, uint16_t, vcvt_f32_f16((float16x4_t)v))
#endif
#endif
INLINE vf load_float16(const void *p, idx n) { return (vf)load_half_bits(p, n); }
INLINE vf load_bfloat16(const void *p, idx n) { return (vf)((vu)load_uint16(p, n) << 16); }

/* Store lanes that hold 0 to 255 as bytes. */
INLINE void store_bytes(void *p, vi v, idx n) {
    typedef uint8_t bytes __attribute__((vector_size(VL)));
    const bytes narrow = __builtin_convertvector(v, bytes);
    if (n >= VL) memcpy(p, &narrow, VL);
    else memcpy(p, &narrow, n);
}

/* The lower and the upper lanes as doubles. */
#if VL == 16
INLINE vd low_half(vf v) { return _mm512_cvtps_pd(_mm512_castps512_ps256(v)); }
INLINE vd high_half(vf v) { return _mm512_cvtps_pd(_mm512_extractf32x8_ps(v, 1)); }
INLINE float sum_lanes(vf v) { return _mm512_reduce_add_ps(v); }
INLINE float max_lanes(vf v) { return _mm512_reduce_max_ps(v); }
#else
#if VL == 8
INLINE vd low_half(vf v) { return _mm256_cvtps_pd(_mm256_castps256_ps128(v)); }
INLINE vd high_half(vf v) { return _mm256_cvtps_pd(_mm256_extractf128_ps(v, 1)); }
#else
INLINE vd low_half(vf v) { return (vd){v[0], v[1]}; }
INLINE vd high_half(vf v) { return (vd){v[2], v[3]}; }
#endif
INLINE float sum_lanes(vf v) {
    four part[VL / 4];
    memcpy(part, &v, sizeof v);
    UNROLL for (int i = 1; i < VL / 4; i++) part[0] += part[i];
    return (part[0][0] + part[0][2]) + (part[0][1] + part[0][3]);
}
INLINE float max_lanes(vf v) {
    float most = v[0];
    UNROLL for (int i = 1; i < VL; i++) most = MAX(most, v[i]);
    return most;
}
#endif
INLINE double sum_doubles(vd v) {
    double sum = 0;
    UNROLL for (int i = 0; i < VL / 2; i++) sum += v[i];
    return sum;
}

/* The sums of the lanes of four vectors, for little more than the cost of one. */
INLINE four sum_each(const vf *v) {
#define FOLD(a, b) (SHUFFLE(a, b, ZIP_LOW) + SHUFFLE(a, b, ZIP_HIGH))
    const vf even = FOLD(v[0], v[2]), odd = FOLD(v[1], v[3]), all = FOLD(even, odd);
#undef FOLD
    four part[VL / 4];
    memcpy(part, &all, sizeof all);
    UNROLL for (int half = VL / 8; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) part[i] += part[i + half];
    return part[0];
}

/* The lanes of `v` that `places` name. */
INLINE vf permute(vf v, vi places) {
#if VL == 16
    return _mm512_permutexvar_ps((__m512i)places, v);
#elif VL == 8
    return _mm256_permutevar8x32_ps(v, (__m256i)places);
#else
    return (vf){v[places[0]], v[places[1]], v[places[2]], v[places[3]]};
#endif
}

/* Swap the rows and the columns of a square. */
INLINE void transpose_square(vf *rows) {
#if VL == 8 /* AVX2 is slow at moving single values between the halves of a vector. */
    vf a[8], b[8];
    UNROLL for (int i = 0; i < 8; i += 2) {
        a[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        a[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
    UNROLL for (int i = 0; i < 8; i += 4)
        UNROLL for (int j = 0; j < 2; j++) {
            b[i + 2 * j] = _mm256_shuffle_ps(a[i + j], a[i + j + 2], 0x44);
            b[i + 2 * j + 1] = _mm256_shuffle_ps(a[i + j], a[i + j + 2], 0xee);
        }
    UNROLL for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(b[i], b[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(b[i], b[i + 4], 0x31);
    }
#else
    UNROLL for (int round = 1; round < VL; round *= 2) {
        vf mixed[VL];
        UNROLL for (int i = 0; i < VL / 2; i++) {
            mixed[2 * i] = SHUFFLE(rows[i], rows[i + VL / 2], ZIP_LOW);
            mixed[2 * i + 1] = SHUFFLE(rows[i], rows[i + VL / 2], ZIP_HIGH);
        }
        UNROLL for (int i = 0; i < VL; i++) rows[i] = mixed[i];
    }
#endif
}

/* In each lane, the sum of the products of two pairs of 16-bit integers. */
INLINE vi multiply_pairs(vs a, vs b) {
#if VL == 16
    return (vi)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif VL == 8
    return (vi)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(X86)
    return (vi)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
    return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#endif
}

/* In each lane, add the products of four unsigned bytes of `a` and four signed bytes of `b`. */
INLINE vu add_byte_products(const int has_vnni, vu sum, vu a, vu b) {
#if VL == 16
    if (has_vnni) {
        __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
        return sum;
    }
#endif
    (void)has_vnni;
    const vi even = multiply_pairs((vs)(a & 0x00ff00ff), (vs)(b << 8) >> 8);
    const vi odd = multiply_pairs((vs)(a >> 8 & 0x00ff00ff), (vs)b >> 8);
    return sum + (vu)even + (vu)odd;
}
