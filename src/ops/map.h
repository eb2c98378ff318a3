/* dnl_map: dst = post(src). */
#ifndef DNL_OPS_MAP_H
#define DNL_OPS_MAP_H

#include "create.h"
#include "output.h"

DNL_COLD static void dnl_write_map(dnl_program *p, dnl_value element, const void *output)
{
    dnl_output out = *(const dnl_output *)output;
    if (out.src_zero) {
        element =
            dnl_lane_binary(p, DNL_LANE_ISUB, element, dnl_load_operand(p, &out, out.src_zero));
        out.sum_type = DNL_S32;
    }
    out.of_bf16 = dnl_needs_floats(&out); /* a map keeps subnormals even so */
    dnl_write_output(p, &out, element);
}

DNL_COLD static bool dnl_map_recipe(dnl_setup *s, const void *descriptor)
{
    const dnl_map_desc *desc = (const dnl_map_desc *)descriptor;
    if (!dnl_check_tensor(&desc->src, "src", s->error))
        return false;
    dnl_tensor result, dst;
    DNL_CLEAR(result);
    const dnl_tensor *shaped = desc->dst.rank > 0 ? &desc->dst : &desc->src;
    result.type = dnl_has_scales(&desc->quantization) ? DNL_F32 : desc->src.type;
    result.rank = shaped->rank;
    memcpy(result.shape, shaped->shape, sizeof result.shape);

    dnl_route route = {0, 0, 0, 0, DNL_NO_SLOT};
    if (!dnl_infer_output(s, &desc->dst, &result, "dst", &dst) ||
        !dnl_add_written(s, &dst, "dst", DNL_FIELD(dst), &route.dst) ||
        !dnl_add_operand(s, &desc->src, "src", DNL_FIELD(src), &route.a))
        return false;
    dnl_output out = dnl_plain_output(s, desc->src.type, dst.type);
    if (!dnl_add_post_ops(s, desc->post, false, &out) ||
        !dnl_add_quantization(s, &desc->quantization, desc->src.type, DNL_NO_TYPE, &out))
        return false;
    if (desc->dynamic && dst.rank == 0)
        return DNL_REFUSE(s, "dynamic is set, but dst has no dimensions");

    dnl_space space;
    dnl_start_space(&space, &dst);
    dnl_attach_operands(s, &space, dst.rank);
    dnl_attach(&space, dst.rank, DNL_SLOT_A, &s->operands[route.a].held);
    if (desc->dynamic) {
        space.dim[0].dynamic = 1;
        s->op->max_batch = dst.shape[0];
    }
    route.b = route.a;
    route.slots = s->op->slots;
    dnl_map_program program = {desc->src.type, dnl_write_map, &out};
    dnl_add_mapper(s, &space, route, program);
    return true;
}

DNNL_LITE_API dnl_op *dnl_map(const dnl_map_desc *desc, dnl_error *error)
{
    return dnl_create("map", dnl_map_recipe, desc, desc ? &desc->options : NULL, error);
}

#endif
