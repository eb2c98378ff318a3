/* The steps of lane programs that compute, each as a loop over a block of lanes.
 *
 * A step reads memory and writes memory, so -ffast-math finds nothing to reorder or fuse. */
#ifndef DNL_PORTABLE_ARITHMETIC_H
#define DNL_PORTABLE_ARITHMETIC_H

#include "scalar.h"

/* Steps work on whole chunks. A constant is one chunk that is read again and again. */
enum { DNL_CHUNK_LOG2 = 5, DNL_CHUNK = 1 << DNL_CHUNK_LOG2 };

/* A value, or the room for one. */
typedef struct dnl_chunks {
    uint32_t *first;
    ptrdiff_t step; /* bytes from one to the next */
} dnl_chunks;

/* The parameters of the functions below, and the arguments for them from an array of the result and
 * four inputs. Compilers heed `restrict` only on parameters. */
#define DNL_LANES_OF_STEP \
    uint32_t *__restrict out, const uint32_t *__restrict a, const uint32_t *__restrict b, \
        const uint32_t *__restrict c, const uint32_t *__restrict d, const dnl_chunks *at, \
        int64_t chunks
#define DNL_LANES_AT(at, chunks) \
    at[0].first, at[1].first, at[2].first, at[3].first, at[4].first, at, chunks

#define DNL_ADVANCE(lanes, index) lanes = (uint32_t *)(void *)((char *)lanes + at[index].step)

/* Runs a statement on `out`, a, b, c and d at every `stride`th index i of each chunk. */
#define DNL_EACH(stride, unrolling, statement) \
    do { \
        unrolling for (int i = 0; i < DNL_CHUNK; i += stride) \
        { \
            statement; \
        } \
        DNL_ADVANCE(out, 0), DNL_ADVANCE(a, 1), DNL_ADVANCE(b, 2), DNL_ADVANCE(c, 3), \
            DNL_ADVANCE(d, 4); \
    } while (--chunks > 0)

#define DNL_EACH_LANE(bits) DNL_EACH(1, DNL_UNROLL_LANES, out[i] = (bits))
#define DNL_EACH_FLOAT(op) DNL_EACH_LANE(dnl_float_bits(dnl_as_float(a[i]) op dnl_as_float(b[i])))
#define DNL_EACH_CHOICE(x, test, y, then, otherwise) \
    DNL_EACH_LANE(dnl_pick(dnl_scalar_compare(x[i], test, y[i]), then[i], otherwise[i]))

/* clang would write out every chunk, which on x86 is mostly for processors without AVX2. */
#if DNL_SPECIALIZES && defined(__clang__) && DNL_PORTABLE_AVX2
#define DNL_UNROLL_LANES _Pragma("clang loop unroll(disable) interleave_count(2)")
#elif DNL_SPECIALIZES && !defined(__clang__) && __GNUC__ >= 8
#define DNL_UNROLL_LANES _Pragma("GCC unroll 4")
#else
#define DNL_UNROLL_LANES
#endif

/* The steps that activations and cells are made of. */
static inline bool dnl_is_common_step(dnl_lane_op op)
{
    return (op >= DNL_LANE_ADD && op <= DNL_LANE_FNMA) || op == DNL_LANE_AND || op == DNL_LANE_SHL;
}

#if DNL_PORTABLE_AVX2
/* One instruction on eight lanes: %0 is the result, %1 is a and %2 is b. A `role` of "+x" starts
 * the result as c, and "=x" does not. */
#define DNL_YMM(role, instruction) \
    { \
        dnl_f32x8 result = *(const dnl_loose_f32x8 *)(c + i); \
        __asm__(instruction \
                : role(result) \
                : "x"(*(const dnl_loose_f32x8 *)(a + i)), "m"(*(const dnl_loose_f32x8 *)(b + i))); \
        *(dnl_loose_f32x8 *)(out + i) = result; \
    }
#define DNL_EACH_YMM(role, instruction) DNL_EACH(8, DNL_UNROLL, DNL_YMM(role, instruction))
#define DNL_ON_A(name) DNL_EACH_YMM("=x", name " {%1, %0|%0, %1}")
#define DNL_ON_A_B(role, name) \
    DNL_EACH(8, DNL_UNROLL, \
             DNL_YMM(role, name \
                     " {%2, %1, %0|%0, %1, %2}") if (DNL_RARELY(i == last && i + 8 < DNL_CHUNK && \
                                                                chunks == 1)) return true)

/* Does a common step, or returns false. In the last chunk, it stops after the vector at `last`. */
DNL_FOR_AVX2 DNL_INLINE bool dnl_ymm_common_step(dnl_lane_op op, int last, DNL_LANES_OF_STEP)
{
    switch (op) {
    case DNL_LANE_ADD: DNL_ON_A_B("=x", "vaddps"); break;
    case DNL_LANE_SUB: DNL_ON_A_B("=x", "vsubps"); break;
    case DNL_LANE_MUL: DNL_ON_A_B("=x", "vmulps"); break;
    case DNL_LANE_DIV: DNL_ON_A_B("=x", "vdivps"); break;
    case DNL_LANE_MIN: DNL_ON_A_B("=x", "vminps"); break;
    case DNL_LANE_MAX: DNL_ON_A_B("=x", "vmaxps"); break;
    case DNL_LANE_FMA: DNL_ON_A_B("+x", "vfmadd231ps"); break;
    case DNL_LANE_FNMA: DNL_ON_A_B("+x", "vfnmadd231ps"); break;
    case DNL_LANE_AND: DNL_ON_A_B("=x", "vandps"); break;
    case DNL_LANE_SHL: DNL_ON_A_B("=x", "vpsllvd"); break;
    default: return false;
    }
    return true;
}

/* The other steps that AVX2 has an instruction for, and C has no word for. */
DNL_FOR_AVX2 static void dnl_compute_by_instruction(dnl_lane_op op, DNL_LANES_OF_STEP)
{
    switch (op) {
    case DNL_LANE_SQRT: DNL_ON_A("vsqrtps"); break;
    case DNL_LANE_ROUND: DNL_EACH_YMM("=x", "vroundps {$8, %1, %0|%0, %1, 8}"); break;
    case DNL_LANE_TO_INT: DNL_ON_A("vcvttps2dq"); break;
    case DNL_LANE_FROM_F16:
        DNL_EACH_YMM("=x", "vpackusdw {%1, %1, %0|%0, %1, %1}\n\t"
                           "vpermq {$8, %0, %0|%0, %0, 8}\n\t"
                           "vcvtph2ps {%x0, %0|%0, %x0}");
        break;
    case DNL_LANE_TO_F16:
        DNL_EACH_YMM("=x", "vcvtps2ph {$0, %1, %x0|%x0, %1, 0}\n\t"
                           "vpmovzxwd {%x0, %0|%0, %x0}");
        break;
    default: break;
    }
}
#endif

/* The same two without those instructions. */
DNL_INLINE bool dnl_common_step(dnl_lane_op op, int imm, DNL_LANES_OF_STEP)
{
    switch (op) {
    case DNL_LANE_ADD: DNL_EACH_FLOAT(+); break;
    case DNL_LANE_SUB: DNL_EACH_FLOAT(-); break;
    case DNL_LANE_MUL: DNL_EACH_FLOAT(*); break;
    case DNL_LANE_DIV: DNL_EACH_LANE(dnl_scalar_divide(a[i], b[i])); break;
    case DNL_LANE_MIN: DNL_EACH_CHOICE(a, DNL_IF_LT, b, a, b); break;
    case DNL_LANE_MAX: DNL_EACH_CHOICE(b, DNL_IF_LT, a, a, b); break;
    case DNL_LANE_FMA: DNL_EACH_LANE(dnl_scalar_fma(a[i], b[i], c[i])); break;
    case DNL_LANE_FNMA: DNL_EACH_LANE(dnl_scalar_fma(a[i] ^ DNL_F32_SIGN, b[i], c[i])); break;
    case DNL_LANE_AND: DNL_EACH_LANE(a[i] & b[i]); break;
    case DNL_LANE_SHL: DNL_EACH_LANE(a[i] << imm); break;
    default: return false;
    }
    return true;
}

DNL_INLINE void dnl_compute_by_hand(dnl_lane_op op, DNL_LANES_OF_STEP)
{
    switch (op) {
    case DNL_LANE_SQRT: DNL_EACH_LANE(dnl_scalar_sqrt(a[i])); break;
    case DNL_LANE_ROUND: DNL_EACH_LANE(dnl_scalar_round(a[i])); break;
    case DNL_LANE_TO_INT: DNL_EACH_LANE(dnl_scalar_to_int(a[i])); break;
    case DNL_LANE_FROM_F16: DNL_EACH_LANE(dnl_scalar_from_f16(a[i])); break;
    case DNL_LANE_TO_F16: DNL_EACH_LANE(dnl_scalar_to_f16(a[i])); break;
    default: break;
    }
}

/* The rest, which C can say. It returns false for those above. */
DNL_INLINE bool dnl_compute_plainly(dnl_lane_op op, int imm, DNL_LANES_OF_STEP)
{
    switch (op) {
    case DNL_LANE_CONSTANT: DNL_EACH_LANE(a[i]); break;
    case DNL_LANE_SELECT:
        switch (imm) {
        case DNL_IF_EQ: DNL_EACH_CHOICE(a, DNL_IF_EQ, b, c, d); break;
        case DNL_IF_NE: DNL_EACH_CHOICE(a, DNL_IF_EQ, b, d, c); break;
        case DNL_IF_LT: DNL_EACH_CHOICE(a, DNL_IF_LT, b, c, d); break;
        default: DNL_EACH_CHOICE(a, DNL_IF_LE, b, c, d); break;
        }
        break;
    case DNL_LANE_OR: DNL_EACH_LANE(a[i] | b[i]); break;
    case DNL_LANE_XOR: DNL_EACH_LANE(a[i] ^ b[i]); break;
    case DNL_LANE_IADD: DNL_EACH_LANE(a[i] + b[i]); break;
    case DNL_LANE_ISUB: DNL_EACH_LANE(a[i] - b[i]); break;
    case DNL_LANE_IMUL: DNL_EACH_LANE(a[i] * b[i]); break;
    case DNL_LANE_IMIN: DNL_EACH_LANE(dnl_pick((int32_t)a[i] < (int32_t)b[i], a[i], b[i])); break;
    case DNL_LANE_IMAX: DNL_EACH_LANE(dnl_pick((int32_t)a[i] > (int32_t)b[i], a[i], b[i])); break;
    case DNL_LANE_SHR: DNL_EACH_LANE(a[i] >> imm); break;
    case DNL_LANE_SAR: DNL_EACH_LANE((uint32_t)((int32_t)a[i] >> imm)); break;
    case DNL_LANE_TO_FLOAT: DNL_EACH_LANE(dnl_float_bits((float)(int32_t)a[i])); break;
    default: return false;
    }
    return true;
}

#endif
