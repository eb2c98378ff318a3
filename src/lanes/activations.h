/* The activations and their derivatives, with PyTorch's values at the kinks.
 *
 * A function that ends in _slope gives f'(x). One that ends in _backward gives gradient * f'(x),
 * and selects where f' is 0 or 1, so that a closed gate stops even an infinite or NaN gradient. */
#ifndef DNL_LANES_ACTIVATIONS_H
#define DNL_LANES_ACTIVATIONS_H

#include "math.h"

/* ---- Made of straight pieces ----------------------------------------------------------------- */

/* x > 0 ? then : otherwise. */
static dnl_value dnl_lane_if_positive(dnl_program *p, dnl_value x, dnl_value then,
                                      dnl_value otherwise)
{
    return dnl_lane_select(p, dnl_lane_float(p, 0), DNL_IF_LT, x, then, otherwise);
}

/* x <= bound ? 0 : otherwise. */
static dnl_value dnl_lane_zero_up_to(dnl_program *p, dnl_value x, float bound, dnl_value otherwise)
{
    dnl_value zero = dnl_lane_float(p, 0);
    return dnl_lane_select(p, x, DNL_IF_LE, dnl_lane_float(p, bound), zero, otherwise);
}

static dnl_value dnl_lane_relu(dnl_program *p, dnl_value x)
{
    return dnl_lane_at_least(p, x, 0);
}

static dnl_value dnl_lane_leaky_relu(dnl_program *p, dnl_value x, float slope)
{
    if (slope == 0)
        return dnl_lane_relu(p, x); /* which is 0 at -inf, where the product would be NaN */
    dnl_value leak = dnl_lane_times(p, x, slope);
    if (slope > 0 && slope <= 1)
        return dnl_lane_binary(p, DNL_LANE_MAX, x, leak);
    return dnl_lane_if_positive(p, x, x, leak);
}

static dnl_value dnl_lane_clip_backward(dnl_program *p, dnl_value gradient, dnl_value x, float low,
                                        float high)
{
    dnl_value zero = dnl_lane_float(p, 0);
    gradient = dnl_lane_select(p, dnl_lane_float(p, low), DNL_IF_LT, x, gradient, zero);
    return dnl_lane_select(p, x, DNL_IF_LT, dnl_lane_float(p, high), gradient, zero);
}

static dnl_value dnl_lane_abs_backward(dnl_program *p, dnl_value gradient, dnl_value x)
{
    dnl_value zero = dnl_lane_float(p, 0);
    dnl_value negated = dnl_lane_with_bits(p, DNL_LANE_XOR, gradient, DNL_F32_SIGN);
    dnl_value left = dnl_lane_select(p, x, DNL_IF_LT, zero, negated, zero);
    return dnl_lane_select(p, zero, DNL_IF_LT, x, gradient, left);
}

static dnl_value dnl_lane_hardsigmoid(dnl_program *p, dnl_value x)
{
    return dnl_lane_clip(p, dnl_lane_affine(p, x, 1.0f / 6, 0.5f), 0, 1);
}

static dnl_value dnl_lane_hardswish(dnl_program *p, dnl_value x)
{
    x = dnl_lane_at_least(p, x, -3);
    dnl_value ramp = dnl_lane_times(p, dnl_lane_plus(p, x, 3), 1.0f / 6);
    return dnl_lane_mul(p, x, dnl_lane_at_most(p, ramp, 1));
}

static dnl_value dnl_lane_hardswish_backward(dnl_program *p, dnl_value gradient, dnl_value x)
{
    dnl_value middle = dnl_lane_mul(p, gradient, dnl_lane_affine(p, x, 1.0f / 3, 0.5f));
    gradient = dnl_lane_select(p, x, DNL_IF_LT, dnl_lane_float(p, 3), middle, gradient);
    return dnl_lane_zero_up_to(p, x, -3, gradient);
}

/* ---- Made of exponentials -------------------------------------------------------------------- */

static dnl_value dnl_lane_elu(dnl_program *p, dnl_value x, float alpha)
{
    return dnl_lane_if_positive(p, x, x, dnl_lane_times(p, dnl_lane_expm1(p, x), alpha));
}

static dnl_value dnl_lane_elu_backward(dnl_program *p, dnl_value gradient, dnl_value x, float alpha)
{
    dnl_value left = dnl_lane_mul(p, gradient, dnl_lane_times(p, dnl_lane_decay(p, x, 1), alpha));
    return dnl_lane_select(p, x, DNL_IF_LE, dnl_lane_float(p, 0), left, gradient);
}

/* numerator / (1 + e)^2, with the square expanded so that the rounding of 1 + e does not double. */
static dnl_value dnl_lane_over_one_plus_squared(dnl_program *p, dnl_value numerator, dnl_value e)
{
    dnl_value sum = dnl_lane_plus(p, e, 2);
    return dnl_lane_div(p, numerator, dnl_lane_fma(p, sum, e, dnl_lane_float(p, 1)));
}

/* sigmoid'(rate * x) = e / (1 + e)^2, where e = exp(-rate * |x|). */
static dnl_value dnl_lane_sigmoid_slope(dnl_program *p, dnl_value x, float rate)
{
    dnl_value e = dnl_lane_decay(p, x, rate);
    return dnl_lane_over_one_plus_squared(p, e, e);
}

static dnl_value dnl_lane_tanh_slope(dnl_program *p, dnl_value x)
{
    return dnl_lane_times(p, dnl_lane_sigmoid_slope(p, x, 2), 4);
}

/* relu(x) + log(1 + e), where e = exp(-|x|). */
static dnl_value dnl_lane_softplus(dnl_program *p, dnl_value x)
{
    /* log(1 + e) / e from 0 to 1, with a relative error of 3.3e-8. */
    static const float c[] = {1.0f,         -0.49999648f, 0.3332133f,  -0.24857217f, 0.19153848f,
                              -0.13754188f, 0.07920883f,  -0.0300683f, 0.0053654225f};
    dnl_value e = dnl_lane_decay(p, x, 1);
    dnl_value ratio = dnl_lane_polynomial(p, e, c, DNL_COUNT(c));
    return dnl_lane_fma(p, ratio, e, dnl_lane_relu(p, x));
}

/* ---- x times a gate -------------------------------------------------------------------------- */

/* Where the gate rises symmetrically from 0 to 1, f(x) - f(-x) = x. So f'(x) follows from
 * `left`, which is f'(-|x|). */
static dnl_value dnl_lane_mirror_slope(dnl_program *p, dnl_value x, dnl_value left)
{
    return dnl_lane_if_positive(p, x, dnl_lane_sub(p, dnl_lane_float(p, 1), left), left);
}

/* The slope of x * sigmoid(u(x)) for an odd u, given u(a) and a * u'(a) at a = |x|. On the left it
 * is e (1 + e - a u'(a)) / (1 + e)^2, where e = exp(-u(a)). */
DNL_COLD static dnl_value dnl_lane_gated_slope(dnl_program *p, dnl_value x, dnl_value u,
                                               dnl_value growth)
{
    dnl_value e = dnl_lane_bounded_exp(p, u, -1);
    dnl_value numerator = dnl_lane_fma(p, dnl_lane_sub(p, e, growth), e, e);
    return dnl_lane_mirror_slope(p, x, dnl_lane_over_one_plus_squared(p, numerator, e));
}

static dnl_value dnl_lane_swish(dnl_program *p, dnl_value x)
{
    x = dnl_lane_at_least(p, x, -DNL_EXP_OVERFLOWS);
    return dnl_lane_div(p, x, dnl_lane_one_plus_decay(p, x, DNL_REDUCE_CLOSELY));
}

static dnl_value dnl_lane_swish_slope(dnl_program *p, dnl_value x)
{
    dnl_value a = dnl_lane_at_most(p, dnl_lane_abs(p, x), -DNL_EXP_VANISHES);
    return dnl_lane_gated_slope(p, x, a, a);
}

/* (1 + tanh(t)) / 2 = sigmoid(2 t), so the approximate GELU's gate is sigmoid(u), where
 * u = x (LINEAR + CUBIC x^2). */
#define DNL_GELU_LINEAR 1.59576912f  /* sqrt(8 / pi) */
#define DNL_GELU_CUBIC 0.0713548163f /* 0.044715 times that */

static dnl_value dnl_lane_gelu_tanh(dnl_program *p, dnl_value x)
{
    x = dnl_lane_at_least(p, x, -10.05f); /* where -u is about DNL_EXP_OVERFLOWS */
    dnl_value ratio = dnl_lane_affine(p, dnl_lane_mul(p, x, x), DNL_GELU_CUBIC, DNL_GELU_LINEAR);
    dnl_value u = dnl_lane_mul(p, x, ratio);
    return dnl_lane_div(p, x, dnl_lane_one_plus_decay(p, u, DNL_REDUCE_ROUGHLY));
}

static dnl_value dnl_lane_gelu_tanh_slope(dnl_program *p, dnl_value x)
{
    dnl_value a = dnl_lane_at_most(p, dnl_lane_abs(p, x), 10.03f); /* where exp(-u) becomes 0 */
    dnl_value square = dnl_lane_mul(p, a, a);
    dnl_value u = dnl_lane_mul(p, a, dnl_lane_affine(p, square, DNL_GELU_CUBIC, DNL_GELU_LINEAR));
    dnl_value slope = dnl_lane_affine(p, square, 3 * DNL_GELU_CUBIC, DNL_GELU_LINEAR);
    return dnl_lane_gated_slope(p, x, u, dnl_lane_mul(p, a, slope));
}

/* gelu(x) = relu(x) - a Q(a), where a = |x| and Q is the normal distribution's tail. Q falls too
 * steeply for a polynomial, but its fifth root does not, so this needs no exponential and no
 * division. */
static dnl_value dnl_lane_gelu(dnl_program *p, dnl_value x)
{
    /* Q(a)^(1/5) from 0 to 5.6, with an absolute error in gelu of 6.2e-8. */
    static const float c[] = {0.8705506f,      -0.13891916f,   -0.04434591f,
                              0.0019677982f,   0.002844215f,   3.7714533e-05f,
                              -0.00018861359f, 3.0679825e-05f, -1.559267e-06f};
    dnl_value relu = dnl_lane_relu(p, x), a = dnl_lane_abs(p, x);
    dnl_value root = dnl_lane_polynomial(p, a, c, DNL_COUNT(c));
    dnl_value scaled = dnl_lane_mul(p, root, a), square = dnl_lane_mul(p, root, root);
    dnl_value y = dnl_lane_fnma(p, dnl_lane_mul(p, square, square), scaled, relu);
    /* Past its interval the polynomial turns negative for good, so the minimum is relu(x). */
    return dnl_lane_binary(p, DNL_LANE_MIN, y, relu);
}

static dnl_value dnl_lane_gelu_slope(dnl_program *p, dnl_value x)
{
    /* gelu'(-a) = exp(-a^2 / 2) c(a) from 0 to 13.3, with an absolute error of 1.8e-8. */
    static const float c[] = {0.5f,         -0.79788345f,   0.24997771f,   -0.13282636f,
                              0.061968427f, -0.025529182f,  0.009050271f,  -0.002614188f,
                              0.00057164f,  -8.640014e-05f, 7.894529e-06f, -3.2457837e-07f};
    dnl_value a = dnl_lane_at_most(p, dnl_lane_abs(p, x), 13.26f); /* where e becomes 0 */
    dnl_value e = dnl_lane_bounded_exp(p, dnl_lane_mul(p, a, a), -0.5f);
    dnl_value left = dnl_lane_mul(p, e, dnl_lane_polynomial(p, a, c, DNL_COUNT(c)));
    return dnl_lane_mirror_slope(p, x, left);
}

/* Mish's gate is tanh(softplus(x)) = h / (1 + h), where h = e + e^2 / 2 and e = exp(x). It rounds
 * to 1 from here up. */
#define DNL_MISH_REACH 20.0f

static dnl_value dnl_lane_mish(dnl_program *p, dnl_value x)
{
    x = dnl_lane_at_least(p, x, DNL_EXP_VANISHES);
    dnl_value e = dnl_lane_bounded_exp(p, dnl_lane_at_most(p, x, DNL_MISH_REACH), 1);
    dnl_value h = dnl_lane_fma(p, dnl_lane_times(p, e, 0.5f), e, e);
    return dnl_lane_mul(p, x, dnl_lane_div(p, h, dnl_lane_plus(p, h, 1)));
}

/* (h (1 + h) + x (e + e^2)) / (1 + h)^2. */
static dnl_value dnl_lane_mish_slope(dnl_program *p, dnl_value x)
{
    x = dnl_lane_clip(p, x, DNL_EXP_VANISHES, DNL_MISH_REACH);
    dnl_value e = dnl_lane_bounded_exp(p, x, 1);
    dnl_value h = dnl_lane_fma(p, dnl_lane_times(p, e, 0.5f), e, e);
    dnl_value sum = dnl_lane_plus(p, h, 1);
    dnl_value growth = dnl_lane_div(p, dnl_lane_fma(p, e, e, e), sum);
    return dnl_lane_div(p, dnl_lane_fma(p, x, growth, h), sum);
}

#endif
