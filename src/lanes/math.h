/* Elementary functions as lane programs: exp, log, tanh, the logistic function and pow.
 *
 * Each reduces its argument to a short interval, and approximates there. tools/fit.py makes the
 * tables, which run from the constant term up; the error beside each is that of the approximation
 * alone. docs/accuracy.md has the measured totals. */
#ifndef DNL_LANES_MATH_H
#define DNL_LANES_MATH_H

#include "constants.h"

/* log(2) as a float, and what that leaves over. */
#define DNL_LN2 0.693147182f
#define DNL_LN2_REST (-1.90465421e-9f)

/* The arguments that take dnl_lane_reduce's scale to exactly 0, and to infinity. They stop short of
 * -127 log(2) and 128 log(2), so that no rounding mode takes the exponent out of its field. */
#define DNL_EXP_VANISHES (-88.0f)
#define DNL_EXP_OVERFLOWS 88.5f

/* ---- Exponentials ---------------------------------------------------------------------------- */

/* exp(rate * x) = scale * exp(rate * rest), where scale = 2^n and |rate * rest| <= log(2) / 2.
 * `rate` is plus or minus a power of two, so it folds exactly into the constants. */
typedef struct dnl_reduced {
    dnl_value scale, rest;
} dnl_reduced;

typedef enum dnl_reduction {
    /* One step shorter, but the exponential is off by n * 2e-9 of itself. For a function that has
     * levelled out before n is large. */
    DNL_REDUCE_ROUGHLY,
    DNL_REDUCE_CLOSELY
} dnl_reduction;

/* rate * x must lie from DNL_EXP_VANISHES to DNL_EXP_OVERFLOWS. */
DNL_COLD static dnl_reduced dnl_lane_reduce(dnl_program *p, dnl_value x, float rate,
                                            dnl_reduction how)
{
    /* Floats near 1.5 * 2^23 are whole numbers. So adding this rounds to n, and leaves n + 127 in
     * the low bits, from where one shift makes it the exponent of a float. */
    const float rounder = 12582912.0f + 127;
    dnl_value biased = dnl_lane_affine(p, x, rate * 1.44269504f, rounder);
    dnl_value n = dnl_lane_plus(p, biased, -rounder);

    dnl_reduced reduced;
    reduced.scale = dnl_lane_shift(p, DNL_LANE_SHL, biased, 23);
    reduced.rest = dnl_lane_fnma(p, n, dnl_lane_float(p, DNL_LN2 / rate), x);
    if (how == DNL_REDUCE_CLOSELY)
        reduced.rest = dnl_lane_fnma(p, n, dnl_lane_float(p, DNL_LN2_REST / rate), reduced.rest);
    return reduced;
}

/* (exp(rate * r) - 1) / r, for the rest r of a reduction. */
static dnl_value dnl_lane_exp_chord(dnl_program *p, dnl_value r, float rate)
{
    /* (exp(r) - 1) / r for |r| <= 0.3467, with a relative error of 1.4e-8. */
    float c[] = {1.0f, 0.49999997f, 0.16666546f, 0.041667435f, 0.00836626f, 0.0013870662f};
    float power = 1;
    for (int i = 0; i < DNL_COUNT(c); i++) {
        power *= rate;
        c[i] *= power;
    }
    return dnl_lane_polynomial(p, r, c, DNL_COUNT(c));
}

/* exp(rate * x), where rate * x is at least DNL_EXP_VANISHES and at most 88. A result below 1e-38
 * may become 0. */
DNL_COLD static dnl_value dnl_lane_bounded_exp(dnl_program *p, dnl_value x, float rate)
{
    dnl_reduced e = dnl_lane_reduce(p, x, rate, DNL_REDUCE_CLOSELY);
    dnl_value chord = dnl_lane_exp_chord(p, e.rest, rate);
    return dnl_lane_mul(p, dnl_lane_fma(p, chord, e.rest, dnl_lane_float(p, 1)), e.scale);
}

/* exp(-rate * |x|), likewise, for every x. */
static dnl_value dnl_lane_decay(dnl_program *p, dnl_value x, float rate)
{
    dnl_value size = dnl_lane_at_most(p, dnl_lane_abs(p, x), -DNL_EXP_VANISHES / rate);
    return dnl_lane_bounded_exp(p, size, -rate);
}

/* factor * exp(x + tail) for every x, where `tail` is a small correction or DNL_NO_VALUE.
 *
 * A single power of two cannot reach the subnormals or the top binade. So this reduces x / 2, and
 * multiplies by the scale twice. */
DNL_COLD static dnl_value dnl_lane_scaled_exp(dnl_program *p, float factor, dnl_value x,
                                              dnl_value tail)
{
    /* exp(r) for |r| <= 0.6933, with a relative error of 1.4e-8. */
    static const float c[] = {1.0f,         1.0f,         0.50000036f,   0.16666618f,
                              0.041661233f, 0.008335938f, 0.0014104682f, 0.00019629051f};
    x = dnl_lane_clip(p, x, 2 * DNL_EXP_VANISHES, 2 * DNL_EXP_OVERFLOWS);
    dnl_reduced half = dnl_lane_reduce(p, x, 0.5f, DNL_REDUCE_CLOSELY);
    dnl_value r = tail == DNL_NO_VALUE ? half.rest : dnl_lane_add(p, half.rest, tail);
    dnl_value y = dnl_lane_times(p, dnl_lane_polynomial(p, r, c, DNL_COUNT(c)), factor);
    return dnl_lane_mul(p, dnl_lane_mul(p, y, half.scale), half.scale);
}

static dnl_value dnl_lane_exp(dnl_program *p, dnl_value x)
{
    return dnl_lane_scaled_exp(p, 1, x, DNL_NO_VALUE);
}

/* exp(x) - 1 for x <= 0, as scale * (exp(rest) - 1) + (scale - 1), which does not cancel. */
static dnl_value dnl_lane_expm1(dnl_program *p, dnl_value x)
{
    x = dnl_lane_at_least(p, x, -20); /* the result rounds to -1 from here down */
    dnl_reduced e = dnl_lane_reduce(p, x, 1, DNL_REDUCE_ROUGHLY);
    dnl_value chord = dnl_lane_exp_chord(p, e.rest, 1);
    dnl_value run = dnl_lane_mul(p, e.rest, e.scale);
    return dnl_lane_fma(p, chord, run, dnl_lane_plus(p, e.scale, -1));
}

/* 1 + exp(-x), for x >= -DNL_EXP_OVERFLOWS. */
static dnl_value dnl_lane_one_plus_decay(dnl_program *p, dnl_value x, dnl_reduction how)
{
    /* exp(-r) for |r| <= 0.3467, with a relative error of 9.2e-8. */
    static const float c[] = {1.0f,         -0.9999997f,  0.4999915f,
                              -0.16667648f, 0.041897874f, -0.008289736f};
    dnl_reduced e = dnl_lane_reduce(p, dnl_lane_at_most(p, x, -DNL_EXP_VANISHES), -1, how);
    dnl_value rest = dnl_lane_polynomial(p, e.rest, c, DNL_COUNT(c));
    return dnl_lane_fma(p, rest, e.scale, dnl_lane_float(p, 1));
}

/* 1 / (1 + exp(-x)). A result below 1e-38 may become 0.
 *
 * It must divide anyway, so it takes exp(-r) as a ratio too, which is a shorter chain of steps than
 * a polynomial: the Pade approximant (even - odd) / (even + odd), with even = 120 + 12 r^2 and
 * odd = 60 r + r^3. Its relative error is 6e-9. Dividing both by 160 puts their sum and difference
 * just below 1, where rounding costs least. */
DNL_COLD static dnl_value dnl_lane_sigmoid(dnl_program *p, dnl_value x, dnl_reduction how)
{
    x = dnl_lane_clip(p, x, -DNL_EXP_OVERFLOWS, -DNL_EXP_VANISHES);
    dnl_reduced e = dnl_lane_reduce(p, x, -1, how);
    dnl_value square = dnl_lane_mul(p, e.rest, e.rest);
    dnl_value even = dnl_lane_affine(p, square, 12.0f / 160, 120.0f / 160);
    dnl_value odd_over_r = dnl_lane_affine(p, square, 1.0f / 160, 60.0f / 160);
    dnl_value above = dnl_lane_fnma(p, odd_over_r, e.rest, even);
    dnl_value below = dnl_lane_fma(p, odd_over_r, e.rest, even);
    return dnl_lane_div(p, below, dnl_lane_fma(p, above, e.scale, below));
}

/* With x = a + r and exp(2 a) = s, tanh(a) is (s - 1) / (s + 1), and the addition formula gives
 *
 *     tanh(x) = ((s - 1) + (s + 1) tanh(r)) / ((s + 1) + (s - 1) tanh(r))
 *
 * Near 0, s is 1 and nothing cancels. The result never leaves [-1, 1]. */
DNL_COLD static dnl_value dnl_lane_tanh(dnl_program *p, dnl_value x)
{
    /* tanh(r) = r + r^3 c(r^2) for |r| <= 0.1734, with a relative error of 5.5e-8. */
    static const float c[] = {-0.33331272f, 0.13110562f};
    x = dnl_lane_clip(p, x, -10, 10); /* the result rounds to -1 or 1 beyond */
    dnl_reduced e = dnl_lane_reduce(p, x, 2, DNL_REDUCE_ROUGHLY);
    dnl_value square = dnl_lane_mul(p, e.rest, e.rest);
    dnl_value cube = dnl_lane_mul(p, square, e.rest);
    dnl_value t = dnl_lane_fma(p, dnl_lane_polynomial(p, square, c, DNL_COUNT(c)), cube, e.rest);

    dnl_value less = dnl_lane_plus(p, e.scale, -1);
    dnl_value more = dnl_lane_plus(p, e.scale, 1);
    dnl_value numerator = dnl_lane_fma(p, more, t, less);
    return dnl_lane_div(p, numerator, dnl_lane_fma(p, less, t, more));
}

/* ---- Logarithms ------------------------------------------------------------------------------ */

/* x = 2^exponent * (1 + fraction) exactly, with 1 + fraction from sqrt(1/2) to sqrt(2). */
typedef struct dnl_factored {
    dnl_value exponent, fraction;
} dnl_factored;

/* For a finite x > 0. */
DNL_COLD static dnl_factored dnl_lane_factor(dnl_program *p, dnl_value x)
{
    /* Scaling everything below 1 by 2^23 brings the subnormals into the normal range. */
    dnl_value zero = dnl_lane_float(p, 0), one = dnl_lane_float(p, 1);
    dnl_value boost = dnl_lane_select(p, x, DNL_IF_LT, one, dnl_lane_float(p, 23), zero);
    dnl_value normal = dnl_lane_select(p, x, DNL_IF_LT, one, dnl_lane_times(p, x, 8388608), x);

    /* Subtracting the bits of sqrt(1/2) leaves the wanted exponent in the exponent field. */
    dnl_value offset = dnl_lane_binary(p, DNL_LANE_ISUB, normal, dnl_lane_float(p, 0.70710678f));
    dnl_value field = dnl_lane_with_bits(p, DNL_LANE_AND, offset, DNL_F32_SIGN | DNL_F32_INFINITY);
    dnl_value exponent = dnl_lane_shift(p, DNL_LANE_SAR, offset, 23);

    dnl_factored factored;
    factored.exponent = dnl_lane_sub(p, dnl_lane_unary(p, DNL_LANE_TO_FLOAT, exponent), boost);
    factored.fraction = dnl_lane_sub(p, dnl_lane_binary(p, DNL_LANE_ISUB, normal, field), one);
    return factored;
}

/* x < 2 x holds only for a finite x > 0. */
static dnl_value dnl_lane_if_finite_positive(dnl_program *p, dnl_value x, dnl_value then,
                                             dnl_value otherwise)
{
    return dnl_lane_select(p, x, DNL_IF_LT, dnl_lane_add(p, x, x), then, otherwise);
}

static dnl_value dnl_lane_log(dnl_program *p, dnl_value x)
{
    /* log(1 + f) = f + f^2 c(f) from -0.2929 to 0.4142, with a relative error of 3e-8. */
    static const float c[] = {-0.4999999f,  0.33333945f, -0.25001776f, 0.1996224f,
                              -0.16570313f, 0.14916354f, -0.14307721f, 0.08738795f};
    dnl_factored parts = dnl_lane_factor(p, x);
    dnl_value f = parts.fraction;
    dnl_value y = dnl_lane_polynomial(p, f, c, DNL_COUNT(c));
    y = dnl_lane_fma(p, y, dnl_lane_mul(p, f, f), f);
    y = dnl_lane_fma(p, parts.exponent, dnl_lane_float(p, DNL_LN2), y);

    /* Infinity and NaN are their own logarithms, and spreading a set sign bit makes a NaN. */
    dnl_value edge = dnl_lane_binary(p, DNL_LANE_OR, x, dnl_lane_shift(p, DNL_LANE_SAR, x, 31));
    dnl_value pole = dnl_lane_bits(p, DNL_F32_SIGN | DNL_F32_INFINITY);
    edge = dnl_lane_select(p, x, DNL_IF_EQ, dnl_lane_float(p, 0), pole, edge);
    return dnl_lane_if_finite_positive(p, x, y, edge);
}

/* ---- Powers ---------------------------------------------------------------------------------- */

/* A number held to more than a float's precision, as head + tail. */
typedef struct dnl_extended {
    dnl_value head, tail;
} dnl_extended;

/* log(x) to about 29 bits, for a finite x > 0, since pow multiplies its error by up to 100.
 * log(1 + f) = 2 atanh(u / 2) = u + u^3 / 12 + ..., where u = f / (1 + f / 2). */
DNL_COLD static dnl_extended dnl_lane_extended_log(dnl_program *p, dnl_value x)
{
    /* 2 atanh(u / 2) = u + u^3 c(u^2) for |u| <= 0.3432, with a relative error of 2.5e-11. */
    static const float c[] = {0.08333333f, 0.012500304f, 0.0022264682f, 0.0004741964f};
    dnl_factored parts = dnl_lane_factor(p, x);
    dnl_value f = parts.fraction, one = dnl_lane_float(p, 1), half = dnl_lane_float(p, 0.5f);
    dnl_value u = dnl_lane_div(p, f, dnl_lane_fma(p, f, half, one));

    /* What rounding took from u is the division's remainder, f - u - u f / 2, over its divisor.
     * Together with the slope of the series, that divisor becomes 1 + u / 2. */
    dnl_value half_u = dnl_lane_mul(p, u, half);
    dnl_value remainder = dnl_lane_fnma(p, half_u, f, dnl_lane_sub(p, f, u));
    dnl_value tail = dnl_lane_div(p, remainder, dnl_lane_add(p, half_u, one));
    dnl_value square = dnl_lane_mul(p, u, u);
    dnl_value series = dnl_lane_polynomial(p, square, c, DNL_COUNT(c));
    tail = dnl_lane_fma(p, parts.exponent, dnl_lane_float(p, 1.42860677e-6f), tail);
    tail = dnl_lane_fma(p, series, dnl_lane_mul(p, square, u), tail);

    /* With the constant above, this makes log(2). It has 15 bits, so its product is exact. */
    dnl_value whole = dnl_lane_times(p, parts.exponent, 0.693145752f);
    dnl_extended result;
    result.head = dnl_lane_add(p, whole, u);
    dnl_value lost = dnl_lane_add(p, dnl_lane_sub(p, whole, result.head), u);
    result.tail = dnl_lane_add(p, tail, lost);
    return result;
}

/* factor * exp(exponent * log(x)), for a finite x > 0. */
static dnl_value dnl_lane_positive_pow(dnl_program *p, float factor, dnl_value x, double exponent)
{
    dnl_extended logarithm = dnl_lane_extended_log(p, x);
    float rounded = (float)exponent, rest = (float)(exponent - (double)rounded);
    dnl_value y = dnl_lane_float(p, rounded);
    dnl_value minor = dnl_lane_mul(p, logarithm.tail, y);
    if (rest != 0)
        minor = dnl_lane_fma(p, logarithm.head, dnl_lane_float(p, rest), minor);
    dnl_value head = dnl_lane_fma(p, logarithm.head, y, minor);
    dnl_value tail = dnl_lane_sub(p, minor, dnl_lane_fnma(p, logarithm.head, y, head));
    /* The tail is large only if the head is out of range, but could then spoil the polynomial. */
    return dnl_lane_scaled_exp(p, factor, head, dnl_lane_clip(p, tail, -0.5f, 0.5f));
}

/* factor * pow(x, exponent), for any exponent but 0. */
DNL_COLD static dnl_value dnl_lane_general_pow(dnl_program *p, float factor, dnl_value x,
                                               double exponent)
{
    int64_t whole = (int64_t)exponent;
    bool is_whole = (double)whole == exponent;

    dnl_value size = dnl_lane_abs(p, x);
    dnl_value y = dnl_lane_positive_pow(p, factor, size, exponent);
    if (!is_whole) {
        dnl_value undefined = dnl_lane_bits(p, DNL_F32_NAN);
        y = dnl_lane_select(p, x, DNL_IF_EQ, size, y, undefined);
    }
    dnl_value edge =
        exponent > 0 ? dnl_lane_times(p, size, factor) : dnl_lane_over(p, factor, size);
    y = dnl_lane_if_finite_positive(p, size, y, edge);
    if (is_whole && whole % 2 != 0)
        y = dnl_lane_binary(p, DNL_LANE_XOR, y, dnl_lane_binary(p, DNL_LANE_XOR, x, size));
    return y;
}

/* pow(x, 1/2), which unlike sqrt is +0 at -0 and +inf at -inf. */
static dnl_value dnl_lane_root(dnl_program *p, dnl_value x)
{
    dnl_value root = dnl_lane_unary(p, DNL_LANE_SQRT, x);
    dnl_value size = dnl_lane_abs(p, x);
    return dnl_lane_if_finite_positive(p, size, root, size);
}

/* factor * pow(x, exponent), with C's rules for negative x, zeros, infinities and NaN. The exponent
 * is at most 2^53 in size. The factor goes in early, so it cannot magnify an underflow. */
DNL_COLD static dnl_value dnl_lane_pow(dnl_program *p, float factor, dnl_value x, double exponent)
{
    if (exponent == 0)
        return dnl_lane_float(p, factor);
    if (exponent == 0.5)
        return dnl_lane_times(p, dnl_lane_root(p, x), factor);
    if (exponent == -0.5)
        return dnl_lane_over(p, factor, dnl_lane_root(p, x));
    if (exponent == -1)
        return dnl_lane_over(p, factor, x);
    if (exponent == -2)
        return dnl_lane_div(p, dnl_lane_over(p, factor, x), x);
    if (exponent == 1 || exponent == 2 || exponent == 3 || exponent == 4) {
        dnl_value y = dnl_lane_times(p, x, factor);
        for (int i = 1; i < (int)exponent; i++)
            y = dnl_lane_mul(p, y, x);
        return y;
    }
    return dnl_lane_general_pow(p, factor, x, exponent);
}

#endif
