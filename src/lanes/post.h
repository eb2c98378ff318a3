/* Post-ops: making them, and checking them. */
#ifndef DNL_LANES_POST_H
#define DNL_LANES_POST_H

#include "../base/types.h"

/* ---- Constructors ---------------------------------------------------------------------------- */

DNNL_LITE_API dnl_post dnl_activation(dnl_post_kind kind)
{
    dnl_post post;
    DNL_CLEAR(post);
    memcpy(&post.kind, &kind, sizeof kind); /* see dnl_enum_number */
    return post;
}

static dnl_post dnl_post_with(dnl_post_kind kind, float alpha, float beta)
{
    dnl_post post = dnl_activation(kind);
    post.alpha = alpha;
    post.beta = beta;
    post.has_parameters = true;
    return post;
}

DNNL_LITE_API dnl_post dnl_leaky_relu(float slope)
{
    return dnl_post_with(DNL_LEAKY_RELU, slope, 0);
}

DNNL_LITE_API dnl_post dnl_elu(float alpha)
{
    return dnl_post_with(DNL_ELU, alpha, 0);
}

DNNL_LITE_API dnl_post dnl_clip(float low, float high)
{
    return dnl_post_with(DNL_CLIP, low, high);
}

DNNL_LITE_API dnl_post dnl_linear(float scale, float shift)
{
    return dnl_post_with(DNL_LINEAR, scale, shift);
}

DNNL_LITE_API dnl_post dnl_pow(float exponent)
{
    return dnl_post_with(DNL_POW, exponent, 0);
}

DNNL_LITE_API dnl_post dnl_binary(dnl_post_kind kind, dnl_tensor operand)
{
    dnl_post post = dnl_activation(DNL_NO_POST);
    memcpy(&post.kind, &kind, sizeof kind);
    post.operand = operand;
    return post;
}

DNNL_LITE_API dnl_post dnl_sum(float scale)
{
    return dnl_post_with(DNL_SUM, scale, 0);
}

DNNL_LITE_API dnl_post dnl_sum_as(float scale, dnl_type type)
{
    dnl_post post = dnl_sum(scale);
    memcpy(&post.sum_type, &type, sizeof type);
    return post;
}

DNNL_LITE_API dnl_post dnl_derivative(dnl_post activation, dnl_tensor saved)
{
    activation.derivative = true;
    activation.operand = saved;
    return activation;
}

/* ---- Kinds ----------------------------------------------------------------------------------- */

/* In the order of dnl_post_kind. */
static const char *const dnl_post_names[] = {
    "none",        "relu",       "gelu",     "gelu_tanh", "tanh",   "sigmoid", "swish", "hardswish",
    "hardsigmoid", "mish",       "softplus", "abs",       "square", "sqrt",    "exp",   "log",
    "round",       "leaky_relu", "elu",      "clip",      "linear", "pow",     "add",   "sub",
    "mul",         "div",        "min",      "max",       "prelu",  "eq",      "ne",    "lt",
    "le",          "gt",         "ge",       "sum"};

/* This and all below but dnl_check_post are for post-ops that have passed it. */
static const char *dnl_post_name(dnl_post_kind kind)
{
    return dnl_post_names[kind];
}

static bool dnl_kind_is_activation(dnl_post_kind kind)
{
    return kind >= DNL_RELU && kind <= DNL_POW;
}

static bool dnl_kind_has_parameters(dnl_post_kind kind)
{
    return (kind >= DNL_LEAKY_RELU && kind <= DNL_POW) || kind == DNL_SUM;
}

static bool dnl_post_is_activation(const dnl_post *post)
{
    return dnl_kind_is_activation(post->kind) && !post->derivative;
}

static bool dnl_post_has_operand(const dnl_post *post)
{
    return (post->kind >= DNL_ADD && post->kind <= DNL_GE) || post->derivative;
}

/* ---- Checks ---------------------------------------------------------------------------------- */

static uint32_t dnl_magnitude_bits(float value)
{
    return dnl_float_bits(value) & ~DNL_F32_SIGN;
}

DNL_COLD static bool dnl_check_post_parameters(const dnl_post *post, int index, dnl_error *error)
{
    const char *name = dnl_post_name(post->kind);
    uint32_t alpha = dnl_magnitude_bits(post->alpha), beta = dnl_magnitude_bits(post->beta);
    if (!dnl_kind_has_parameters(post->kind)) {
        if (alpha || beta)
            return dnl_fail(error, DNL_INVALID,
                            "post[%d]: %s takes no parameters, but alpha is %g and beta is %g",
                            index, name, (double)post->alpha, (double)post->beta);
        return true;
    }
    if (!post->has_parameters)
        return dnl_fail(error, DNL_INVALID, "post[%d]: %s has parameters, so make it with dnl_%s",
                        index, name, name);
    if (alpha > DNL_F32_INFINITY || beta > DNL_F32_INFINITY)
        return dnl_fail(error, DNL_INVALID, "post[%d]: %s of %s is NaN", index,
                        alpha > DNL_F32_INFINITY ? "alpha" : "beta", name);
    if (post->kind == DNL_CLIP && post->alpha > post->beta)
        return dnl_fail(error, DNL_INVALID, "post[%d]: clip has low %.9g above high %.9g", index,
                        (double)post->alpha, (double)post->beta);
    return true;
}

/* Everything but the operand's own type and shape, and the size of sum_type. */
DNL_COLD static bool dnl_check_post(const dnl_post *post, int index, dnl_error *error)
{
    int kind = dnl_enum_number(&post->kind, sizeof post->kind);
    if (kind < 0 || kind >= DNL_COUNT(dnl_post_names))
        return dnl_fail(error, DNL_INVALID, "post[%d]: unknown kind %d", index, kind);
    const char *name = dnl_post_name(post->kind);

    int sum_type = dnl_enum_number(&post->sum_type, sizeof post->sum_type);
    if (sum_type < 0 || sum_type > DNL_U8)
        return dnl_fail(error, DNL_INVALID, "post[%d]: unknown sum_type %d", index, sum_type);
    if (sum_type != DNL_NO_TYPE && kind != DNL_SUM)
        return dnl_fail(error, DNL_INVALID, "post[%d]: %s takes no sum_type, but has %s", index,
                        name, dnl_type_name(post->sum_type));

    if (post->derivative && (!dnl_kind_is_activation(post->kind) || kind == DNL_ROUND))
        return dnl_fail(error, DNL_INVALID, "post[%d]: %s has no derivative", index, name);

    bool given = dnl_enum_number(&post->operand.type, sizeof post->operand.type) != DNL_NO_TYPE;
    if (given && !dnl_post_has_operand(post))
        return dnl_fail(error, DNL_INVALID, "post[%d]: %s takes no operand", index, name);
    if (!given && dnl_post_has_operand(post))
        return dnl_fail(error, DNL_INVALID, "post[%d]: %s%s needs an operand", index,
                        post->derivative ? "the derivative of " : "", name);
    return dnl_check_post_parameters(post, index, error);
}

#endif
