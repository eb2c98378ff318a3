/* The tensors around a sum: dst, and the zero points, scales, bias and post-ops on the way to it.
 * This checks them and gives them slots. */
#ifndef DNL_OPS_OPERANDS_H
#define DNL_OPS_OPERANDS_H

#include "../lanes/post.h"
#include "mapper.h"

/* The operands that an epilogue may have. Each is a slot, or 0 if it is left out. */
typedef struct dnl_output {
    const dnl_setup *setup;
    dnl_type type;     /* of dst */
    dnl_type sum_type; /* of what goes in: s32 or f32, or any type in a map */
    bool of_bf16;      /* the sum is a bf16 product, which may treat subnormals as zero */
    int bias;
    int src_scale, src_zero, weights_scale, weights_zero, dst_scale, dst_zero;
    const dnl_post *post[DNL_MAX_POST]; /* null where there is none */
    int post_operand[DNL_MAX_POST];

    /* A program that makes several outputs has this one at `step` along the dimension `along`. */
    const dnl_dim *along;
    int64_t step;

    /* For products of integers. The kernel multiplies src + src_shift by the weights. */
    int src_shift;
    int64_t depth;              /* the products in each sum */
    int src_sums, weights_sums; /* each factor alone, summed along k */
} dnl_output;

DNL_COLD static dnl_output dnl_plain_output(const dnl_setup *s, dnl_type sum_type, dnl_type type)
{
    dnl_output output;
    DNL_CLEAR(output);
    output.setup = s;
    output.sum_type = sum_type;
    output.type = type;
    return output;
}

/* Completes a descriptor's output. `expected` has the right shape and the default type. */
DNL_COLD static bool dnl_infer_output(dnl_setup *s, const dnl_tensor *given,
                                      const dnl_tensor *expected, const char *name,
                                      dnl_tensor *result)
{
    *result = *expected;
    if (dnl_is_given(given)) {
        if (!dnl_check_tensor(given, name, s->error))
            return false;
        if (given->rank > 0 && !dnl_same_shape(given, expected))
            return DNL_REFUSE(s, "%s has shape %s, but the result has shape %s", name,
                              dnl_shape_text(given).text, dnl_shape_text(expected).text);
        if (given->data)
            return DNL_REFUSE(s, "%s cannot be a constant", name);
        *result = given->rank > 0 ? *given : *expected;
        result->type = given->type;
    }
    if (!dnl_check_tensor(result, name, s->error))
        return false;
    *result = dnl_explicit(*result);
    return true;
}

/* Gives a checked tensor that the op writes its slot. The first one is DNL_SLOT_DST. */
DNL_COLD static bool dnl_add_written(dnl_setup *s, const dnl_tensor *tensor, const char *name,
                                     int field, int *slot)
{
    dnl_tensor live = dnl_explicit(*tensor);
    live.data = NULL;
    live.constant = false;
    if (!dnl_has_distinct_elements(&live))
        return DNL_REFUSE(s, "%s has overlapping elements: shape %s, strides %s", name,
                          dnl_shape_text(&live).text, dnl_list_text(live.strides, live.rank).text);
    *slot = dnl_add_tensor(s, &live, field);
    s->operands[*slot].output = true;
    return true;
}

static void dnl_store_unchanged(dnl_program *p, dnl_value element, const void *type)
{
    dnl_lane_store(p, dnl_place_of(DNL_SLOT_DST, *(const dnl_type *)type), element);
}

/* Adds the stage that copies a constant densely, with room after it for a padded load. */
DNL_COLD static void dnl_copy_constant(dnl_setup *s, int slot)
{
    dnl_operand *operand = &s->operands[slot];
    dnl_tensor *held = &operand->held;
    for (int i = 0; i < held->rank; i++) {
        held->shape[i] = held->strides[i] ? held->shape[i] : 1;
        held->strides[i] = 0;
    }
    *held = dnl_explicit(*held);
    s->op->bindings[slot].memory = dnl_keep_buffer(s, dnl_extent_of(held).bytes + DNL_CACHE_LINE);

    dnl_space space;
    dnl_start_space(&space, held);
    dnl_attach(&space, held->rank, DNL_SLOT_A, &operand->tensor);
    dnl_route route = {DNL_SLOT_NEW, DNL_SLOT_NEW, slot, DNL_SLOT_FREE, slot};
    dnl_map_program copy = {held->type, dnl_store_unchanged, &held->type};
    dnl_add_mapper(s, &space, route, copy);
}

static bool dnl_check_broadcast(dnl_setup *s, const dnl_tensor *tensor, const char *name,
                                const dnl_tensor *target)
{
    return dnl_broadcasts_to(tensor, target) ||
           DNL_REFUSE(s, "%s has shape %s, which does not broadcast to %s", name,
                      dnl_shape_text(tensor).text, dnl_shape_text(target).text);
}

/* Gives a slot to a tensor that is read element by element beside dst, if the tensor is there. */
DNL_COLD static bool dnl_add_operand(dnl_setup *s, const dnl_tensor *tensor, const char *name,
                                     int field, int *slot)
{
    const dnl_tensor *dst = &s->operands[DNL_SLOT_DST].tensor;
    if (!dnl_is_given(tensor))
        return true;
    if (!dnl_check_tensor(tensor, name, s->error) || !dnl_check_broadcast(s, tensor, name, dst))
        return false;
    *slot = dnl_add_tensor(s, tensor, field);
    s->operands[*slot].elementwise = true;
    if (dnl_is_constant(s, *slot))
        dnl_copy_constant(s, *slot);
    return true;
}

static bool dnl_add_bias(dnl_setup *s, const dnl_tensor *bias, dnl_output *out)
{
    if (!dnl_is_given(bias)) {
        dnl_add_absent(s, DNL_FIELD(bias));
        return true;
    }
    if (!dnl_add_operand(s, bias, "bias", DNL_FIELD(bias), &out->bias))
        return false;
    if (dnl_is_integer(bias->type) && out->sum_type != DNL_S32)
        return DNL_REFUSE(s, "bias has type %s, which needs an integer src",
                          dnl_type_name(bias->type));
    return true;
}

/* What to write in place of a forward activation. Some are more likely meant for the gradient. */
static const char *dnl_backward_advice(dnl_post_kind kind)
{
    switch (kind) {
    case DNL_LINEAR: return "to scale the gradient, use dnl_binary with DNL_MUL";
    case DNL_CLIP:
        return "to clip the gradient, use dnl_binary with DNL_MIN and DNL_MAX, and to go back "
               "through a clip, dnl_derivative";
    case DNL_ROUND: return "it has no derivative, so leave it out";
    default: return "use dnl_derivative";
    }
}

DNL_COLD static bool dnl_add_post_ops(dnl_setup *s, const dnl_post *chain, bool backward,
                                      dnl_output *out)
{
    for (int i = 0; i < DNL_MAX_POST; i++) {
        const dnl_post *post = &chain[i];
        if (!dnl_check_post(post, i, s->error))
            return false;
        if (post->kind == DNL_NO_POST)
            continue;
        if (backward && dnl_post_is_activation(post))
            return DNL_REFUSE(s, "post[%d]: a backward pass cannot apply %s; %s", i,
                              dnl_post_name(post->kind), dnl_backward_advice(post->kind));
        if (post->kind == DNL_SUM && post->sum_type != DNL_NO_TYPE &&
            dnl_type_size(post->sum_type) != dnl_type_size(out->type))
            return DNL_REFUSE(s, "post[%d]: sum cannot read a dst of type %s as %s", i,
                              dnl_type_name(out->type), dnl_type_name(post->sum_type));
        char name[] = "post[0].operand";
        name[5] = (char)('0' + i);
        if (!dnl_add_operand(s, &post->operand, name, DNL_FIELD(post) + i * (int)sizeof(void *),
                             &out->post_operand[i]))
            return false;
        out->post[i] = post->kind == DNL_SUM && post->alpha == 0 ? NULL : post;
    }
    return true;
}

/* `src` and `weights` are the types of those tensors, or DNL_NO_TYPE if the op has none. */
DNL_COLD static bool dnl_add_quantization(dnl_setup *s, const dnl_quantization *q, dnl_type src,
                                          dnl_type weights, dnl_output *out)
{
    const struct {
        const dnl_tensor *tensor;
        const char *name;
        int field, *slot;
        dnl_type owner;
    } table[] = {
        {&q->src_scale, "src_scale", DNL_FIELD(src_scale), &out->src_scale, src},
        {&q->src_zero_point, "src_zero_point", DNL_FIELD(src_zero_point), &out->src_zero, src},
        {&q->weights_scale, "weights_scale", DNL_FIELD(weights_scale), &out->weights_scale,
         weights},
        {&q->weights_zero_point, "weights_zero_point", DNL_FIELD(weights_zero_point),
         &out->weights_zero, weights},
        {&q->dst_scale, "dst_scale", DNL_FIELD(dst_scale), &out->dst_scale, out->type},
        {&q->dst_zero_point, "dst_zero_point", DNL_FIELD(dst_zero_point), &out->dst_zero,
         out->type},
    };
    for (int i = 0; i < DNL_COUNT(table); i++) {
        const dnl_tensor *tensor = table[i].tensor;
        bool is_zero_point = i % 2;
        if (!dnl_is_given(tensor)) {
            /* A backward pass, which has no src, may share the arguments of a quantized one. */
            s->op->undeclared |= src == DNL_NO_TYPE ? 0 : 1u << i;
            continue;
        }
        if (table[i].owner == DNL_NO_TYPE)
            return DNL_REFUSE(s, "%s has no meaning for this op", table[i].name);
        if (!dnl_add_operand(s, tensor, table[i].name, table[i].field, table[i].slot))
            return false;
        if (is_zero_point ? !dnl_is_integer(tensor->type) : tensor->type != DNL_F32)
            return DNL_REFUSE(s, "%s has type %s, but must be %s", table[i].name,
                              dnl_type_name(tensor->type), is_zero_point ? "s32, s8 or u8" : "f32");
        if (table[i].slot == &out->weights_zero && !dnl_is_integer(src))
            return DNL_REFUSE(s, "weights_zero_point needs an integer src, not %s",
                              dnl_type_name(src));
        if (is_zero_point && !dnl_is_integer(table[i].owner))
            return DNL_REFUSE(s, "%s is for integers, but its tensor has type %s", table[i].name,
                              dnl_type_name(table[i].owner));
    }
    return true;
}

DNL_COLD static bool dnl_has_scales(const dnl_quantization *q)
{
    return dnl_is_given(&q->src_scale) || dnl_is_given(&q->weights_scale) ||
           dnl_is_given(&q->dst_scale);
}

/* Adds the strides of every such operand to the space's first `rank` dimensions, which
 * are dst's. */
DNL_COLD static void dnl_attach_operands(const dnl_setup *s, dnl_space *space, int rank)
{
    for (int slot = DNL_SLOT_FREE; slot < s->op->slots; slot++)
        if (s->operands[slot].elementwise)
            dnl_attach(space, rank, slot, &s->operands[slot].held);
}

/* Lets a kernel read whole vectors from the operands that the op keeps itself. */
DNL_COLD static void dnl_pad_constant_operands(const dnl_setup *s, dnl_kernel_desc *desc)
{
    for (int slot = DNL_SLOT_FREE; slot < s->op->slots; slot++)
        desc->layout[slot].padded =
            dnl_is_constant(s, slot) && s->operands[slot].elementwise &&
            desc->layout[slot].col == dnl_type_size(s->operands[slot].held.type);
}

#endif
