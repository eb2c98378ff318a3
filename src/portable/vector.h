/* The portable back end's vector, and the few things that it can do.
 *
 * On x86 the hot loops are compiled twice, for the build's own target and for AVX2. Each is written
 * once, as a DNL_INLINE body with an `avx2` parameter, and two wrappers make that a constant.
 *
 * Single instructions are in assembly wherever C cannot ask for them: whether a * b + c is fused is
 * up to the user's flags, and the headers of intrinsics take longer to compile than all of this
 * back end. */
#ifndef DNL_PORTABLE_VECTOR_H
#define DNL_PORTABLE_VECTOR_H

#include "../base/common.h"

/* Tests define this as 0, to try the code that other compilers get. */
#ifndef DNL_GNU_VECTORS
#if DNL_GNU_C && (defined(__SSE2__) || defined(__ARM_NEON) || defined(__wasm_simd128__))
#define DNL_GNU_VECTORS 1
#else
#define DNL_GNU_VECTORS 0
#endif
#endif

/* gcc for Windows spills AVX registers to a stack that it has not aligned for them. */
#if DNL_GNU_VECTORS && DNL_X86_64 && (defined(__clang__) || !defined(_WIN32))
#define DNL_PORTABLE_AVX2 1
#define DNL_FOR_AVX2 __attribute__((target("avx2,fma,f16c")))
#else
#define DNL_PORTABLE_AVX2 0
#endif

#if DNL_GNU_VECTORS && defined(__AARCH64EL__)
#define DNL_NEON 1
#else
#define DNL_NEON 0
#endif

/* Under a sanitizer, every copy of a loop takes long to compile and none is fast. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define DNL_SANITIZED
#elif defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer) || \
    __has_feature(undefined_behavior_sanitizer)
#define DNL_SANITIZED
#endif
#endif

#if DNL_GNU_C && defined(__OPTIMIZE__) && !defined(DNL_SANITIZED)
#define DNL_SPECIALIZES 1
#define DNL_INLINE static inline __attribute__((always_inline))
#elif defined(_MSC_VER)
#define DNL_SPECIALIZES 0
#define DNL_INLINE static __forceinline
#else
#define DNL_SPECIALIZES 0
#define DNL_INLINE static inline
#endif

/* Keeps the copy for the build's own target out of its caller, which AVX2 runs too. */
#if DNL_GNU_C
#define DNL_FOR_BASELINE __attribute__((noinline))
#else
#define DNL_FOR_BASELINE
#endif

/* Arrays of vectors stay in registers only if every loop over them is unrolled. */
#if DNL_SPECIALIZES && defined(__clang__)
#define DNL_UNROLL _Pragma("clang loop unroll(full)")
#elif DNL_SPECIALIZES && __GNUC__ >= 8
#define DNL_UNROLL _Pragma("GCC unroll 12")
#else
#define DNL_UNROLL
#endif

/* ---- Four lanes ------------------------------------------------------------------------------ */

#if DNL_GNU_VECTORS
typedef float dnl_f32x4 __attribute__((vector_size(16)));
typedef float dnl_loose_f32x4 __attribute__((vector_size(16), aligned(1), may_alias));
typedef uint32_t dnl_u32x4 __attribute__((vector_size(16)));
typedef short dnl_s16x8 __attribute__((vector_size(16)));
#else
typedef float dnl_f32x4[4];
typedef uint32_t dnl_u32x4[4];
#endif

typedef struct dnl_quad {
    dnl_f32x4 lane; /* or the bits of integers */
} dnl_quad;

DNL_INLINE void dnl_quad_load(dnl_quad *quad, const char *from)
{
#if DNL_GNU_VECTORS
    quad->lane = *(const dnl_loose_f32x4 *)from;
#else
    memcpy(quad, from, sizeof *quad);
#endif
}

DNL_INLINE void dnl_quad_store(char *to, const dnl_quad *quad)
{
#if DNL_GNU_VECTORS
    *(dnl_loose_f32x4 *)to = quad->lane;
#else
    memcpy(to, quad, sizeof *quad);
#endif
}

DNL_INLINE void dnl_quad_splat(dnl_quad *quad, uint32_t bits)
{
    dnl_u32x4 all = {bits, bits, bits, bits};
    memcpy(&quad->lane, &all, sizeof all);
}

DNL_INLINE void dnl_quad_mask(dnl_quad *quad, const dnl_quad *mask)
{
#if DNL_GNU_VECTORS
    quad->lane = (dnl_f32x4)((dnl_u32x4)quad->lane & (dnl_u32x4)mask->lane);
#else
    for (int i = 0; i < 16; i++)
        ((unsigned char *)quad)[i] &= ((const unsigned char *)mask)[i];
#endif
}

DNL_INLINE void dnl_quad_multiply_add(dnl_quad *sum, const dnl_quad *a, const dnl_quad *b)
{
#if DNL_NEON
    __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum->lane) : "w"(a->lane), "w"(b->lane));
#elif DNL_GNU_VECTORS
    sum->lane += a->lane * b->lane;
#else
    for (int i = 0; i < 4; i++)
        sum->lane[i] += a->lane[i] * b->lane[i];
#endif
}

/* The same, where all of a's lanes are equal. NEON then needs only one of them. */
DNL_INLINE void dnl_quad_scale_add(dnl_quad *sum, const dnl_quad *a, const dnl_quad *b)
{
#if DNL_NEON
    __asm__("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sum->lane) : "w"(b->lane), "w"(a->lane[0]));
#else
    dnl_quad_multiply_add(sum, a, b);
#endif
}

/* Each lane is a pair of s16, the same throughout a. Both products go into the lane's s32 sum. */
DNL_INLINE void dnl_quad_multiply_pairs(dnl_quad *sum, const dnl_quad *a, const dnl_quad *b)
{
#if DNL_GNU_VECTORS && defined(__SSE2__)
    dnl_u32x4 both = (dnl_u32x4)__builtin_ia32_pmaddwd128((dnl_s16x8)a->lane, (dnl_s16x8)b->lane);
    __asm__("paddd {%1, %0|%0, %1}" : "+x"(sum->lane) : "x"(both));
#elif DNL_GNU_VECTORS && defined(__wasm_simd128__)
    dnl_u32x4 both =
        (dnl_u32x4)__builtin_wasm_dot_s_i32x4_i16x8((dnl_s16x8)a->lane, (dnl_s16x8)b->lane);
    sum->lane = (dnl_f32x4)((dnl_u32x4)sum->lane + both);
#elif DNL_NEON
    /* The first of each of b's pairs goes to the low half. A tile does this once for all rows. */
    const dnl_u32x4 order = {0x05040100, 0x0D0C0908, 0x07060302, 0x0F0E0B0A};
    dnl_f32x4 halves;
    __asm__("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(halves) : "w"(b->lane), "w"(order));
    __asm__("smlal %0.4s, %1.4h, %2.h[0]" : "+w"(sum->lane) : "w"(halves), "x"(a->lane));
    __asm__("smlal2 %0.4s, %1.8h, %2.h[1]" : "+w"(sum->lane) : "w"(halves), "x"(a->lane));
#ifndef __clang__
    __asm__ __volatile__("" : "+w"(sum->lane)); /* or gcc loads all of A first, and spills it */
#endif
#else
    int16_t x[8], y[8];
    uint32_t total[4];
    memcpy(x, a, sizeof x);
    memcpy(y, b, sizeof y);
    memcpy(total, sum, sizeof total);
    for (int i = 0; i < 4; i++)
        total[i] += (uint32_t)(x[2 * i] * y[2 * i]) + (uint32_t)(x[2 * i + 1] * y[2 * i + 1]);
    memcpy(sum, total, sizeof total);
#endif
}

/* Alternates the lanes of a and b: those of their first halves, or of their second. */
DNL_INLINE void dnl_quad_interleave(dnl_quad *to, const dnl_quad *a, const dnl_quad *b, bool second)
{
#if DNL_GNU_VECTORS && defined(__clang__)
    to->lane = second ? __builtin_shufflevector(a->lane, b->lane, 2, 6, 3, 7)
                      : __builtin_shufflevector(a->lane, b->lane, 0, 4, 1, 5);
#elif DNL_GNU_VECTORS
    const dnl_u32x4 low = {0, 4, 1, 5}, high = {2, 6, 3, 7};
    to->lane = __builtin_shuffle(a->lane, b->lane, second ? high : low);
#else
    for (int i = 0; i < 4; i++)
        memcpy(&to->lane[i], &(i % 2 ? b : a)->lane[2 * second + i / 2], 4);
#endif
}

/* 4 x 4 lanes, by interleaving each row with the one two further on, twice. */
DNL_INLINE void dnl_transpose_quads(char *to, int64_t to_row, const char *from, int64_t from_row)
{
    dnl_quad rows[4], mixed[4];
    DNL_UNROLL
    for (int i = 0; i < 4; i++)
        dnl_quad_load(&rows[i], from + i * from_row);
    DNL_UNROLL
    for (int i = 0; i < 4; i++)
        dnl_quad_interleave(&mixed[i], &rows[i / 2], &rows[i / 2 + 2], i % 2);
    DNL_UNROLL
    for (int i = 0; i < 4; i++) {
        dnl_quad_interleave(&rows[i], &mixed[i / 2], &mixed[i / 2 + 2], i % 2);
        dnl_quad_store(to + i * to_row, &rows[i]);
    }
}

/* ---- A vector -------------------------------------------------------------------------------- */

/* Tiles are sized for 16 vectors. ARM64 has 32 registers, so there a vector is two of them. */
enum { DNL_QUADS = DNL_NEON ? 2 : 1, DNL_MOST_LANES = 8 };

#if DNL_PORTABLE_AVX2
typedef float dnl_f32x8 __attribute__((vector_size(32)));
typedef float dnl_loose_f32x8 __attribute__((vector_size(32), aligned(1), may_alias));
typedef uint32_t dnl_u32x8 __attribute__((vector_size(32)));
#endif

/* Each compiled copy of a loop uses only one of the members. */
typedef struct dnl_vector {
    dnl_quad quad[DNL_QUADS];
#if DNL_PORTABLE_AVX2
    dnl_f32x8 ymm;
#endif
} dnl_vector;

#if DNL_PORTABLE_AVX2
/* Hands the work of a DNL_INLINE body to a DNL_FOR_AVX2 function. */
#define DNL_IF_AVX2(avx2, call) \
    if (avx2) { \
        call; \
        return; \
    }

DNL_FOR_AVX2 static inline void dnl_ymm_load(dnl_vector *v, const char *from)
{
    v->ymm = *(const dnl_loose_f32x8 *)from;
}

DNL_FOR_AVX2 static inline void dnl_ymm_store(char *to, const dnl_vector *v)
{
    *(dnl_loose_f32x8 *)to = v->ymm;
}

DNL_FOR_AVX2 static inline void dnl_ymm_splat(dnl_vector *v, uint32_t bits)
{
    dnl_u32x8 all = {bits, bits, bits, bits, bits, bits, bits, bits};
    v->ymm = (dnl_f32x8)all;
}

DNL_FOR_AVX2 static inline void dnl_ymm_multiply_add(dnl_vector *sum, const dnl_vector *a,
                                                     const dnl_vector *b, bool pairs)
{
    dnl_f32x8 total = sum->ymm, both;
    if (pairs)
        __asm__("vpmaddwd {%3, %2, %1|%1, %2, %3}\n\tvpaddd {%1, %0, %0|%0, %0, %1}"
                : "+x"(total), "=&x"(both)
                : "x"(a->ymm), "x"(b->ymm));
    else
        __asm__("vfmadd231ps {%2, %1, %0|%0, %1, %2}" : "+x"(total) : "x"(a->ymm), "x"(b->ymm));
    sum->ymm = total;
}

DNL_FOR_AVX2 static inline void dnl_ymm_mask(dnl_vector *v, const dnl_vector *mask)
{
    v->ymm = (dnl_f32x8)((dnl_u32x8)v->ymm & (dnl_u32x8)mask->ymm);
}
#else
#define DNL_IF_AVX2(avx2, call) (void)(avx2);
#endif

DNL_INLINE int dnl_vector_lanes(bool avx2)
{
    return avx2 ? 8 : 4 * DNL_QUADS;
}

DNL_INLINE void dnl_vector_load(dnl_vector *v, const char *from, bool avx2)
{
    DNL_IF_AVX2(avx2, dnl_ymm_load(v, from))
    DNL_UNROLL
    for (int i = 0; i < DNL_QUADS; i++)
        dnl_quad_load(&v->quad[i], from + 16 * i);
}

DNL_INLINE void dnl_vector_store(char *to, const dnl_vector *v, bool avx2)
{
    DNL_IF_AVX2(avx2, dnl_ymm_store(to, v))
    DNL_UNROLL
    for (int i = 0; i < DNL_QUADS; i++)
        dnl_quad_store(to + 16 * i, &v->quad[i]);
}

DNL_INLINE void dnl_vector_splat(dnl_vector *v, uint32_t bits, bool avx2)
{
    DNL_IF_AVX2(avx2, dnl_ymm_splat(v, bits))
    DNL_UNROLL
    for (int i = 0; i < DNL_QUADS; i++)
        dnl_quad_splat(&v->quad[i], bits);
}

DNL_INLINE void dnl_vector_mask(dnl_vector *v, const dnl_vector *mask, bool avx2)
{
    DNL_IF_AVX2(avx2, dnl_ymm_mask(v, mask))
    DNL_UNROLL
    for (int i = 0; i < DNL_QUADS; i++)
        dnl_quad_mask(&v->quad[i], &mask->quad[i]);
}

/* sum += a * b, on floats. */
DNL_INLINE void dnl_vector_multiply_add(dnl_vector *sum, const dnl_vector *a, const dnl_vector *b,
                                        bool avx2)
{
    DNL_IF_AVX2(avx2, dnl_ymm_multiply_add(sum, a, b, false))
    DNL_UNROLL
    for (int i = 0; i < DNL_QUADS; i++)
        dnl_quad_multiply_add(&sum->quad[i], &a->quad[i], &b->quad[i]);
}

/* The same where `a` is the bits of one lane, on floats or on pairs of s16. */
DNL_INLINE void dnl_vector_scale_add(dnl_vector *sum, uint32_t a, const dnl_vector *b, bool pairs,
                                     bool avx2)
{
    dnl_vector all;
    dnl_vector_splat(&all, a, avx2);
    DNL_IF_AVX2(avx2, dnl_ymm_multiply_add(sum, &all, b, pairs))
    DNL_UNROLL
    for (int i = 0; i < DNL_QUADS; i++) {
        if (pairs)
            dnl_quad_multiply_pairs(&sum->quad[i], &all.quad[i], &b->quad[i]);
        else
            dnl_quad_scale_add(&sum->quad[i], &all.quad[i], &b->quad[i]);
    }
}

#endif
