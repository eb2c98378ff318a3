/* What matmul and inner product share: the types that they take, and the sums of one factor alone
 * that zero points and the bias gradient need. */
#ifndef DNL_OPS_PRODUCT_H
#define DNL_OPS_PRODUCT_H

#include "contraction.h"

static bool dnl_check_factor_types(dnl_setup *s, dnl_type src, dnl_type weights)
{
    bool supported = src == DNL_F32    ? weights != DNL_S32
                     : src == DNL_BF16 ? weights != DNL_S32 && weights != DNL_F32
                     : src == DNL_F16  ? weights == DNL_F16
                     : dnl_is_fp8(src) ? dnl_is_fp8(weights)
                                       : dnl_is_int8(src) && dnl_is_int8(weights);
    return supported ||
           DNL_REFUSE(
               s,
               "src of type %s cannot be multiplied by weights of type %s; supported are f32 "
               "by any but s32, bf16 by any but f32 and s32, f16 by f16, fp8 by fp8, and s8 "
               "or u8 by s8 or u8",
               dnl_type_name(src), dnl_type_name(weights));
}

static inline dnl_type dnl_sum_type(dnl_type factor)
{
    return dnl_is_integer(factor) ? DNL_S32 : DNL_F32;
}

static dnl_type dnl_default_dst_type(dnl_type src, const dnl_quantization *quantization)
{
    return dnl_has_scales(quantization) ? DNL_F32 : dnl_is_integer(src) ? DNL_S32 : src;
}

/* A factor's scale must be the same for everything that one of its lines contributes to. */
DNL_COLD static bool dnl_check_constant_along(dnl_setup *s, int slot, const char *name,
                                              int from_last, const char *direction)
{
    const dnl_tensor *tensor = &s->operands[slot].tensor;
    if (slot && tensor->rank >= from_last && tensor->shape[tensor->rank - from_last] > 1)
        return DNL_REFUSE(s, "%s has shape %s, but must be the same along each %s of dst", name,
                          dnl_shape_text(tensor).text, direction);
    return true;
}

/* The tensors of a forward product. */
typedef struct dnl_forward {
    const dnl_tensor *src, *weights, *bias;
    const dnl_post *post;
    const dnl_quantization *quantization;
} dnl_forward;

/* Gives them all slots, after dst's, and describes the output. */
DNL_COLD static bool dnl_add_forward(dnl_setup *s, const dnl_forward *f, const dnl_tensor *dst,
                                     dnl_route *route, dnl_output *out)
{
    if (!dnl_check_factor_types(s, f->src->type, f->weights->type) ||
        !dnl_add_written(s, dst, "dst", DNL_FIELD(dst), &route->dst))
        return false;
    route->a = dnl_add_tensor(s, f->src, DNL_FIELD(src));
    route->b = dnl_add_tensor(s, f->weights, DNL_FIELD(weights));
    *out = dnl_plain_output(s, dnl_sum_type(f->src->type), dst->type);
    out->of_bf16 = f->src->type == DNL_BF16;
    if (!dnl_add_bias(s, f->bias, out) || !dnl_add_post_ops(s, f->post, false, out) ||
        !dnl_add_quantization(s, f->quantization, f->src->type, f->weights->type, out))
        return false;
    route->slots = s->op->slots;
    route->constant = DNL_NO_SLOT;
    return true;
}

DNL_COLD static bool dnl_check_matrix_quantization(dnl_setup *s, const dnl_output *out)
{
    return dnl_check_constant_along(s, out->src_scale, "src_scale", 1, "row") &&
           dnl_check_constant_along(s, out->src_zero, "src_zero_point", 1, "row") &&
           dnl_check_constant_along(s, out->weights_scale, "weights_scale", 2, "column") &&
           dnl_check_constant_along(s, out->weights_zero, "weights_zero_point", 2, "column");
}

/* Adds the stage that sums the slot route.b over the space's reduced dimensions, as a product with
 * ones. */
DNL_COLD static void dnl_add_summation(dnl_setup *s, dnl_space *space, dnl_route route,
                                       const dnl_output *out)
{
    static const float one = 1;
    static const uint8_t integer_one = 1;
    dnl_type type = dnl_slot_type(s, &route, route.b);
    route.a = dnl_add_slot(s, DNL_FROM_OP, DNL_NO_FIELD);
    s->op->bindings[route.a].memory = dnl_is_integer(type) ? (char *)&integer_one : (char *)&one;
    /* Integers of opposite signs multiply without a shift. */
    s->operands[route.a].tensor.type = type == DNL_S8 ? DNL_U8 : type == DNL_U8 ? DNL_S8 : DNL_F32;

    dnl_problem problem;
    dnl_contraction *c = dnl_plan_contraction(s, space, route, out, &problem);
    if (c)
        dnl_build_contraction(s, c, &problem, out);
}

/* Sums one factor of a planned contraction along k, and returns the slot where its epilogue finds
 * the result. That happens once for a constant, and otherwise at the start of each run. */
DNL_COLD static int dnl_add_factor_sums(dnl_setup *s, dnl_contraction *c, int side)
{
    int factor = side == DNL_SLOT_A ? c->route.a : c->route.b, slot = s->op->slots;
    bool constant = dnl_is_constant(s, factor);
    dnl_dim *dims[2 + 2 * DNL_COUNT(c->batch.dim)] = {&c->k, side == DNL_SLOT_A ? &c->m : &c->n};
    int count = 2;
    for (int i = 0; i < c->batch.rank + c->k_batch.rank; i++)
        dims[count++] = i < c->batch.rank ? &c->batch.dim[i] : &c->k_batch.dim[i - c->batch.rank];

    dnl_space space;
    space.rank = 0;
    int64_t bytes = 4;
    for (int i = 0; i < count; i++) {
        dnl_dim *dim = dims[i];
        if (!dim->reduced && dim->stride[side] == 0)
            continue;
        dnl_dim *copy = dnl_add_dim(&space, dim->size, dim->reduced);
        copy->dynamic = constant ? 0 : dim->dynamic;
        copy->stride[DNL_SLOT_B] = dim->stride[side];
        if (!dim->reduced) {
            copy->stride[DNL_SLOT_DST] = dim->stride[slot] = bytes;
            bytes *= dim->size;
        }
    }

    dnl_add_intermediate(s, bytes, constant);
    s->operands[slot].held.type = DNL_S32;
    c->route.slots = s->op->slots;
    dnl_output out = dnl_plain_output(s, DNL_S32, DNL_S32);
    dnl_route route = {0, constant ? (int)DNL_SLOT_NEW : factor, slot, DNL_SLOT_FREE,
                       constant ? factor : (int)DNL_NO_SLOT};
    dnl_add_summation(s, &space, route, &out);
    return slot;
}

/* Adds a product, and whatever sums its zero points need. The space has dst's `rank` dimensions
 * first, and the strides of A and B. */
DNL_COLD static void dnl_add_product(dnl_setup *s, dnl_space *space, int rank, dnl_route route,
                                     dnl_output *out)
{
    dnl_attach_operands(s, space, rank);
    dnl_problem problem;
    dnl_contraction *c = dnl_plan_contraction(s, space, route, out, &problem);
    if (!c)
        return;
    out->src_shift = dnl_shift_between(problem.a.view.type, c->plan.tile.format.a);
    out->depth = problem.k * problem.k_batch;
    if (out->depth > 0 && (out->src_zero || out->src_shift))
        out->weights_sums = dnl_add_factor_sums(s, c, DNL_SLOT_B);
    if (out->depth > 0 && out->weights_zero)
        out->src_sums = dnl_add_factor_sums(s, c, DNL_SLOT_A);
    dnl_build_contraction(s, c, &problem, out);
}

#endif
