/* What each post-op appends to a lane program. The post-op has passed dnl_check_post. */
#ifndef DNL_LANES_APPLY_H
#define DNL_LANES_APPLY_H

#include "activations.h"
#include "post.h"

/* pow's exponent. From 2^40 up they are all even, and give only 0, 1 and infinity. */
static float dnl_post_exponent(const dnl_post *post)
{
    const float largest = 1099511627776.0f;
    if (dnl_magnitude_bits(post->alpha) <= dnl_float_bits(largest))
        return post->alpha;
    return dnl_float_bits(post->alpha) & DNL_F32_SIGN ? -largest : largest;
}

DNL_COLD static dnl_value dnl_lane_activation(dnl_program *p, const dnl_post *post, dnl_value x)
{
    switch (post->kind) {
    case DNL_RELU: return dnl_lane_relu(p, x);
    case DNL_GELU: return dnl_lane_gelu(p, x);
    case DNL_GELU_TANH: return dnl_lane_gelu_tanh(p, x);
    case DNL_TANH: return dnl_lane_tanh(p, x);
    case DNL_SIGMOID: return dnl_lane_sigmoid(p, x, DNL_REDUCE_CLOSELY);
    case DNL_SWISH: return dnl_lane_swish(p, x);
    case DNL_HARDSWISH: return dnl_lane_hardswish(p, x);
    case DNL_HARDSIGMOID: return dnl_lane_hardsigmoid(p, x);
    case DNL_MISH: return dnl_lane_mish(p, x);
    case DNL_SOFTPLUS: return dnl_lane_softplus(p, x);
    case DNL_ABS: return dnl_lane_abs(p, x);
    case DNL_SQUARE: return dnl_lane_mul(p, x, x);
    case DNL_SQRT: return dnl_lane_unary(p, DNL_LANE_SQRT, x);
    case DNL_EXP: return dnl_lane_exp(p, x);
    case DNL_LOG: return dnl_lane_log(p, x);
    case DNL_ROUND: return dnl_lane_unary(p, DNL_LANE_ROUND, x);
    case DNL_LEAKY_RELU: return dnl_lane_leaky_relu(p, x, post->alpha);
    case DNL_ELU: return dnl_lane_elu(p, x, post->alpha);
    case DNL_CLIP: return dnl_lane_clip(p, x, post->alpha, post->beta);
    case DNL_LINEAR: return dnl_lane_affine(p, x, post->alpha, post->beta);
    case DNL_POW: return dnl_lane_pow(p, 1, x, dnl_post_exponent(post));
    default: return x;
    }
}

/* f'(x), for the activations that dnl_lane_backward leaves to it. */
DNL_COLD static dnl_value dnl_lane_slope(dnl_program *p, const dnl_post *post, dnl_value x)
{
    float exponent = dnl_post_exponent(post);
    switch (post->kind) {
    case DNL_GELU: return dnl_lane_gelu_slope(p, x);
    case DNL_GELU_TANH: return dnl_lane_gelu_tanh_slope(p, x);
    case DNL_TANH: return dnl_lane_tanh_slope(p, x);
    case DNL_SIGMOID: return dnl_lane_sigmoid_slope(p, x, 1);
    case DNL_SWISH: return dnl_lane_swish_slope(p, x);
    case DNL_MISH: return dnl_lane_mish_slope(p, x);
    case DNL_SOFTPLUS: return dnl_lane_sigmoid(p, x, DNL_REDUCE_CLOSELY);
    case DNL_SQUARE: return dnl_lane_add(p, x, x);
    case DNL_EXP: return dnl_lane_exp(p, x);
    case DNL_POW:
        return exponent == 0 ? dnl_lane_float(p, 0)
                             : dnl_lane_pow(p, post->alpha, x, (double)exponent - 1);
    default: return dnl_lane_float(p, post->alpha); /* linear */
    }
}

/* gradient * f'(x). */
DNL_COLD static dnl_value dnl_lane_backward(dnl_program *p, const dnl_post *post,
                                            dnl_value gradient, dnl_value x)
{
    switch (post->kind) {
    case DNL_RELU: return dnl_lane_zero_up_to(p, x, 0, gradient);
    case DNL_LEAKY_RELU:
        return dnl_lane_if_positive(p, x, gradient, dnl_lane_times(p, gradient, post->alpha));
    case DNL_ELU: return dnl_lane_elu_backward(p, gradient, x, post->alpha);
    case DNL_CLIP: return dnl_lane_clip_backward(p, gradient, x, post->alpha, post->beta);
    case DNL_HARDSIGMOID:
        return dnl_lane_clip_backward(p, dnl_lane_times(p, gradient, 1.0f / 6), x, -3, 3);
    case DNL_HARDSWISH: return dnl_lane_hardswish_backward(p, gradient, x);
    case DNL_ABS: return dnl_lane_abs_backward(p, gradient, x);
    case DNL_SQRT:
        return dnl_lane_div(p, gradient, dnl_lane_times(p, dnl_lane_unary(p, DNL_LANE_SQRT, x), 2));
    case DNL_LOG: return dnl_lane_div(p, gradient, x);
    default: return dnl_lane_mul(p, gradient, dnl_lane_slope(p, post, x));
    }
}

/* 1 if the comparison holds, else 0. */
static dnl_value dnl_lane_compare(dnl_program *p, dnl_value a, dnl_comparison test, dnl_value b)
{
    dnl_value one = dnl_lane_float(p, 1);
    return dnl_lane_select(p, a, test, b, one, dnl_lane_float(p, 0));
}

/* A min or max step keeps a NaN in b. This keeps one in a too. */
static dnl_value dnl_lane_extreme(dnl_program *p, dnl_lane_op op, dnl_value a, dnl_value b)
{
    return dnl_lane_select(p, a, DNL_IF_NE, a, a, dnl_lane_binary(p, op, a, b));
}

static dnl_value dnl_lane_sum(dnl_program *p, dnl_value x, float scale, dnl_value old)
{
    if (scale == 0)
        return x;
    if (scale == 1)
        return dnl_lane_add(p, x, old);
    return dnl_lane_fma(p, old, dnl_lane_float(p, scale), x);
}

/* Applies `post` to x. `operand` is in f32: the binary operand, the saved tensor, or for a sum
 * whose scale is not 0, what dst held. Otherwise it is DNL_NO_VALUE. */
DNL_COLD static dnl_value dnl_lane_post(dnl_program *p, const dnl_post *post, dnl_value x,
                                        dnl_value operand)
{
    if (post->derivative)
        return dnl_lane_backward(p, post, x, operand);
    switch (post->kind) {
    case DNL_ADD: return dnl_lane_add(p, x, operand);
    case DNL_SUB: return dnl_lane_sub(p, x, operand);
    case DNL_MUL: return dnl_lane_mul(p, x, operand);
    case DNL_DIV: return dnl_lane_div(p, x, operand);
    case DNL_MIN: return dnl_lane_extreme(p, DNL_LANE_MIN, x, operand);
    case DNL_MAX: return dnl_lane_extreme(p, DNL_LANE_MAX, x, operand);
    case DNL_PRELU: return dnl_lane_if_positive(p, x, x, dnl_lane_mul(p, x, operand));
    case DNL_EQ: return dnl_lane_compare(p, x, DNL_IF_EQ, operand);
    case DNL_NE: return dnl_lane_compare(p, x, DNL_IF_NE, operand);
    case DNL_LT: return dnl_lane_compare(p, x, DNL_IF_LT, operand);
    case DNL_LE: return dnl_lane_compare(p, x, DNL_IF_LE, operand);
    case DNL_GT: return dnl_lane_compare(p, operand, DNL_IF_LT, x);
    case DNL_GE: return dnl_lane_compare(p, operand, DNL_IF_LE, x);
    case DNL_SUM: return dnl_lane_sum(p, x, post->alpha, operand);
    default: return dnl_lane_activation(p, post, x);
    }
}

#endif
