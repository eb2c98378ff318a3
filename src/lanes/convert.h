/* Conversions between f32 and the other types, as lane programs, so that every back end gives the
 * same bits. No result depends on the thread's rounding mode (but for s32 to f32), or on whether it
 * flushes denormals: the fp8 types travel through f16, whose conversions ignore both.
 *
 *     f16   s eeeee mmmmmmmmmm   bias 15
 *     e5m2  s eeeee mm           the high byte of an f16
 *     e4m3  s  eeee mmm          bias 7; no infinity, and only 1111 111 is NaN */
#ifndef DNL_LANES_CONVERT_H
#define DNL_LANES_CONVERT_H

#include "constants.h"

/* With a zero put above its exponent, an e4m3 is the f16 of 1/256 of its value. */
static dnl_value dnl_lane_from_e4m3(dnl_program *p, dnl_value bits)
{
    /* Adding the sign bit to itself moves it up and leaves that zero. Adding 1 first flips the bit
     * for NaN alone, which so gets a one there, and becomes an f16 NaN. */
    dnl_value next = dnl_lane_with_bits(p, DNL_LANE_IADD, bits, 1);
    dnl_value sign = dnl_lane_with_bits(p, DNL_LANE_AND, next, 0x80);
    dnl_value spread = dnl_lane_binary(p, DNL_LANE_IADD, bits, sign);
    dnl_value half = dnl_lane_shift(p, DNL_LANE_SHL, spread, 7);
    dnl_value scaled = dnl_lane_unary(p, DNL_LANE_FROM_F16, half);
    return dnl_lane_times(p, scaled, 256);
}

/* The f32 value of `bits`, which is what a load of `type` gave. */
DNL_COLD static dnl_value dnl_lane_widen(dnl_program *p, dnl_type type, dnl_value bits)
{
    if (dnl_is_integer(type))
        return dnl_lane_unary(p, DNL_LANE_TO_FLOAT, bits);
    switch (type) {
    case DNL_BF16: return dnl_lane_shift(p, DNL_LANE_SHL, bits, 16);
    case DNL_F16: return dnl_lane_unary(p, DNL_LANE_FROM_F16, bits);
    case DNL_F8_E4M3: return dnl_lane_from_e4m3(p, bits);
    case DNL_F8_E5M2:
        return dnl_lane_unary(p, DNL_LANE_FROM_F16, dnl_lane_shift(p, DNL_LANE_SHL, bits, 8));
    default: return bits;
    }
}

static dnl_value dnl_lane_to_bf16(dnl_program *p, dnl_value x)
{
    /* Add just under a half, or exactly a half if the bits that stay are odd. */
    dnl_value odd = dnl_lane_with_bits(p, DNL_LANE_AND, dnl_lane_shift(p, DNL_LANE_SHR, x, 16), 1);
    dnl_value nudged = dnl_lane_with_bits(p, DNL_LANE_IADD, x, 0x7FFF);
    dnl_value rounded = dnl_lane_binary(p, DNL_LANE_IADD, nudged, odd);
    /* That could turn a NaN into infinity or zero. */
    dnl_value kept = dnl_lane_select(p, x, DNL_IF_EQ, x, rounded, dnl_lane_bits(p, DNL_F32_NAN));
    return dnl_lane_shift(p, DNL_LANE_SHR, kept, 16);
}

/* Rounds x to a format with `digits` bits after the point and this exponent bias, and returns the
 * f16 that has the same fields. Going to f16 first would round twice. */
DNL_COLD static dnl_value dnl_lane_round_in_f16(dnl_program *p, dnl_value x, uint32_t digits,
                                                uint32_t bias)
{
    /* The power of two at or below |x|, but no less than the format's smallest normal number. */
    dnl_value power = dnl_lane_with_bits(p, DNL_LANE_AND, x, DNL_F32_INFINITY);
    power = dnl_lane_with_bits(p, DNL_LANE_IMAX, power, (127 + 1 - bias) << 23);
    /* Count x in units of the last place, power / 2^digits. Both multiplications are exact. */
    dnl_value per_unit =
        dnl_lane_binary(p, DNL_LANE_ISUB, dnl_lane_bits(p, (2 * 127 + digits) << 23), power);
    dnl_value units = dnl_lane_unary(p, DNL_LANE_ROUND, dnl_lane_mul(p, x, per_unit));
    dnl_value unit = dnl_lane_with_bits(p, DNL_LANE_ISUB, power, (digits + 15 - bias) << 23);
    return dnl_lane_unary(p, DNL_LANE_TO_F16, dnl_lane_mul(p, units, unit));
}

static dnl_value dnl_lane_to_e4m3(dnl_program *p, dnl_value x)
{
    dnl_value size = dnl_lane_at_most(p, dnl_lane_abs(p, x), 448); /* its largest number */
    dnl_value fields = dnl_lane_shift(p, DNL_LANE_SHR, dnl_lane_round_in_f16(p, size, 3, 7), 7);
    fields = dnl_lane_with_bits(p, DNL_LANE_IMIN, fields, 0x7F); /* only NaN is higher */
    dnl_value top = dnl_lane_shift(p, DNL_LANE_SHR, x, 24);
    return dnl_lane_binary(p, DNL_LANE_OR, fields, dnl_lane_with_bits(p, DNL_LANE_AND, top, 0x80));
}

static dnl_value dnl_lane_to_nearest_int(dnl_program *p, dnl_value x)
{
    return dnl_lane_unary(p, DNL_LANE_TO_INT, dnl_lane_unary(p, DNL_LANE_ROUND, x));
}

/* NaN passes both bounds and becomes INT32_MIN, of which a narrow store keeps only zeros. */
static dnl_value dnl_lane_to_small_int(dnl_program *p, dnl_value x, float low, float high)
{
    return dnl_lane_to_nearest_int(p, dnl_lane_clip(p, x, low, high));
}

/* Whatever is out of range becomes INT32_MIN, which is right only at the low end. */
static dnl_value dnl_lane_to_s32(dnl_program *p, dnl_value x)
{
    dnl_value whole = dnl_lane_to_nearest_int(p, x);
    dnl_value limit = dnl_lane_float(p, 2147483648.0f);
    whole = dnl_lane_select(p, limit, DNL_IF_LE, x, dnl_lane_bits(p, INT32_MAX), whole);
    return dnl_lane_select(p, x, DNL_IF_EQ, x, whole, dnl_lane_bits(p, 0));
}

/* What to store as `type` for the f32 x. The bits above a float type's size are zero, while those
 * above an integer type's mean nothing. */
DNL_COLD static dnl_value dnl_lane_narrow(dnl_program *p, dnl_type type, dnl_value x)
{
    if (type == DNL_S16)
        return dnl_lane_to_small_int(p, x, INT16_MIN, INT16_MAX);
    switch (type) {
    case DNL_BF16: return dnl_lane_to_bf16(p, x);
    case DNL_F16: return dnl_lane_unary(p, DNL_LANE_TO_F16, x);
    case DNL_F8_E4M3: return dnl_lane_to_e4m3(p, x);
    case DNL_F8_E5M2: return dnl_lane_shift(p, DNL_LANE_SHR, dnl_lane_round_in_f16(p, x, 2, 15), 8);
    case DNL_S32: return dnl_lane_to_s32(p, x);
    case DNL_S8: return dnl_lane_to_small_int(p, x, INT8_MIN, INT8_MAX);
    case DNL_U8: return dnl_lane_to_small_int(p, x, 0, UINT8_MAX);
    default: return x;
    }
}

/* Element `index` of a word of several, as a load would give it. */
static dnl_value dnl_lane_field(dnl_program *p, dnl_value word, dnl_type type, int index)
{
    int bits = 8 * dnl_type_size(type);
    word = dnl_lane_shift(p, DNL_LANE_SHL, word, 32 - bits * (index + 1));
    return dnl_lane_shift(p, type == DNL_S8 ? DNL_LANE_SAR : DNL_LANE_SHR, word, 32 - bits);
}

/* Puts x into a word as its element `index`, above those that it has. */
static dnl_value dnl_lane_join(dnl_program *p, dnl_value word, dnl_value x, dnl_type type,
                               int index)
{
    x = dnl_lane_shift(p, DNL_LANE_SHL, x, 8 * dnl_type_size(type) * index);
    return dnl_lane_binary(p, DNL_LANE_OR, word, x);
}

#endif
