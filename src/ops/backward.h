/* What the backward passes of every layer share: their checks, and their slots. */
#ifndef DNL_OPS_BACKWARD_H
#define DNL_OPS_BACKWARD_H

#include "output.h"

static bool dnl_check_pass(dnl_setup *s, const dnl_pass *pass)
{
    if (!DNL_CHECK_ENUM(*pass, "pass", DNL_BACKWARD, s->error))
        return false;
    if (*pass == DNL_BACKWARD)
        return DNL_REFUSE(s, "pass DNL_BACKWARD is for an RNN; use DNL_BACKWARD_DATA and "
                             "DNL_BACKWARD_WEIGHTS");
    return true;
}

static bool dnl_check_gradient_type(dnl_setup *s, const dnl_tensor *tensor, const char *name)
{
    return !dnl_is_integer(tensor->type) ||
           DNL_REFUSE(s, "%s has type %s; backward passes support f32, bf16, f16 and fp8", name,
                      dnl_type_name(tensor->type));
}

/* The checked tensors of a layer, for a backward pass. */
typedef struct dnl_backward {
    dnl_pass pass;
    const dnl_tensor *src, *weights, *dst;
    const dnl_post *post;
    const dnl_quantization *quantization;
} dnl_backward;

/* Gives slots to the gradient that the pass writes, to diff_dst as A and the other factor as B. */
DNL_COLD static bool dnl_add_backward(dnl_setup *s, const dnl_backward *b, dnl_route *route,
                                      dnl_output *out)
{
    bool of_data = b->pass == DNL_BACKWARD_DATA;
    const dnl_tensor *written = of_data ? b->src : b->weights;
    if (!dnl_check_gradient_type(s, b->src, "src") ||
        !dnl_check_gradient_type(s, b->weights, "weights") ||
        !dnl_check_gradient_type(s, b->dst, "dst") ||
        !dnl_add_written(s, written, of_data ? "src" : "weights",
                         of_data ? DNL_FIELD(diff_src) : DNL_FIELD(diff_weights), &route->dst))
        return false;
    route->a = dnl_add_tensor(s, b->dst, DNL_FIELD(diff_dst));
    route->b = of_data ? dnl_add_tensor(s, b->weights, DNL_FIELD(weights))
                       : dnl_add_tensor(s, b->src, DNL_FIELD(src));

    /* With no types, any quantization is refused. */
    *out = dnl_plain_output(s, DNL_F32, DNL_NO_TYPE);
    if (!dnl_add_quantization(s, b->quantization, DNL_NO_TYPE, DNL_NO_TYPE, out))
        return false;
    out->type = written->type;
    out->of_bf16 = b->dst->type == DNL_BF16;
    if (!dnl_add_post_ops(s, b->post, true, out))
        return false;
    route->slots = s->op->slots;
    route->constant = DNL_NO_SLOT;
    return true;
}

/* Sets `slot` to that of the bias's gradient, or to DNL_NO_SLOT if there is no bias. */
static bool dnl_add_bias_gradient_slot(dnl_setup *s, const dnl_tensor *bias, int *slot)
{
    *slot = DNL_NO_SLOT;
    if (!dnl_is_given(bias)) {
        dnl_add_absent(s, DNL_FIELD(diff_bias));
        return true;
    }
    for (int i = DNL_SLOT_FREE; i < s->op->slots; i++) /* see dnl_bias_gradient_output */
        s->operands[i].read_again = dnl_elements(&s->operands[i].tensor) == 1;
    return dnl_check_tensor(bias, "bias", s->error) && dnl_check_gradient_type(s, bias, "bias") &&
           dnl_add_written(s, bias, "bias", DNL_FIELD(diff_bias), slot);
}

/* The bias's gradient gets those post-ops of the weights' that mean the same for any shape. */
DNL_COLD static dnl_output dnl_bias_gradient_output(const dnl_output *weights, dnl_type type)
{
    dnl_output out = *weights;
    out.type = type;
    for (int i = 0; i < DNL_MAX_POST; i++)
        if (out.post_operand[i] && dnl_elements(&out.post[i]->operand) != 1)
            out.post[i] = NULL;
    return out;
}

#endif
