/* Backward weights: poses the gradients of the weights and the bias, and chooses their methods. */
#ifndef DNL_OPS_CONV_WEIGHTS_PASS_H
#define DNL_OPS_CONV_WEIGHTS_PASS_H

#include "../product.h"
#include "gradient_depthwise.h"
#include "gradient_winograd.h"
#include "layer.h"
#include "unroll.h"

typedef struct dnl_gradient_candidates {
    dnl_gradient direct, other;
    dnl_depthwise_gradient depthwise;
    dnl_winograd_gradient winograd;
    dnl_unroller unrollers[2];
} dnl_gradient_candidates;

DNL_COLD static const dnl_convolver *dnl_choose_gradient(const dnl_setup *s,
                                                         const dnl_conv_problem *p, bool direct,
                                                         dnl_gradient_candidates *c)
{
    enum { FEW_PAIRS = 32 }; /* of an input and an output, in a group */
    const dnl_convolver *depthwise = &c->depthwise.base.base, *winograd = &c->winograd.base.base;
    bool thin = p->groups > 1 && p->inputs > 0 && p->inputs * p->outputs <= FEW_PAIRS;
    if (thin)
        dnl_plan_depthwise_gradient(s, p, &c->depthwise);
    if (dnl_is_depthwise(p))
        return depthwise;
    dnl_plan_direct_gradient(s, p, &c->direct, &c->other);
    if (thin && depthwise->cycles < c->direct.base.cycles)
        return depthwise;
    direct = direct || !dnl_plan_winograd_gradient(s, p, &c->winograd) ||
             winograd->cycles > c->direct.base.cycles;
    return direct ? &c->direct.base : winograd;
}

/* Adds the stages that make a gradient's sums. */
DNL_COLD static dnl_gradient *dnl_add_gradient(dnl_setup *s, const dnl_convolver *best,
                                               const dnl_gradient_candidates *c)
{
    void *kept = NULL;
    if (best == &c->depthwise.base.base && (kept = dnl_keep_plan(s, best, sizeof c->depthwise)))
        dnl_build_depthwise_gradient(s, (dnl_depthwise_gradient *)kept);
    if (best == &c->direct.base && (kept = dnl_keep_plan(s, best, sizeof c->direct)))
        dnl_build_direct_gradient(s, (dnl_gradient *)kept, false);
    if (best == &c->winograd.base.base && (kept = dnl_keep_plan(s, best, sizeof c->winograd)))
        dnl_build_winograd_gradient(s, (dnl_winograd_gradient *)kept);
    if (kept)
        dnl_add_gradient_stages(s, (dnl_gradient *)kept);
    return (dnl_gradient *)kept;
}

/* Adds the stage that moves a gradient's sums, from `offset` on, to route.dst. The space has their
 * strides as slot A's. */
DNL_COLD static void dnl_deliver_gradient(dnl_setup *s, const dnl_gradient *g, int64_t offset,
                                          dnl_space *space, dnl_route route, const dnl_output *out)
{
    route.a = route.b = dnl_add_slot(s, DNL_FROM_SCRATCH, DNL_NO_FIELD);
    s->op->bindings[route.a].scratch_offset = s->op->bindings[g->sums_slot].scratch_offset + offset;
    dnl_map_program program = {DNL_F32, dnl_finish_sum, out};
    dnl_add_mapper(s, space, route, program);
}

DNL_COLD static void dnl_split_off_groups(const dnl_conv_problem *p, dnl_dim *outputs,
                                          dnl_dim *groups)
{
    for (int slot = 0; slot < DNL_MAX_SLOTS; slot++)
        groups->stride[slot] = outputs->stride[slot] * p->outputs;
    groups->size = p->groups;
    outputs->size = p->outputs;
}

/* The space of a gradient whose first dimension is the narrow side's channels, cut into groups. */
DNL_COLD static void dnl_gradient_space(const dnl_gradient *g, dnl_space *space)
{
    dnl_dim *groups = dnl_add_dim(space, 1, false);
    dnl_split_off_groups(&g->base.problem, &space->dim[0], groups);
    groups->stride[DNL_SLOT_A] = g->group_bytes;
    space->dim[0].stride[DNL_SLOT_A] = g->output_bytes;
}

/* The forward problem from the slot `wide` to the slot `narrow`, for a gradient to read
 * them both. */
DNL_COLD static void dnl_pose_gradient(const dnl_setup *s, const dnl_conv_layer *layer, int wide,
                                       int narrow, dnl_conv_problem *p)
{
    dnl_space space;
    dnl_start_space(&space, &s->operands[narrow].tensor);
    dnl_pose_conv(layer, &s->operands[wide].tensor, &s->operands[narrow].tensor, &space, false, p);
    p->route.a = wide;
    p->route.dst = narrow;
}

/* Makes the weights' space that of the product of the narrow tensor, as A, and the matrix. */
DNL_COLD static void dnl_unrolled_gradient_space(const dnl_conv_problem *p,
                                                 const dnl_unrolled *narrow,
                                                 const dnl_unrolled *matrix, dnl_space *space)
{
    int first_axis = DNL_AXES + 2 - space->rank;
    space->dim[0].stride[DNL_SLOT_A] = narrow->input;
    space->dim[1].stride[DNL_SLOT_B] = matrix->input;
    dnl_dim *images = dnl_add_dim(space, p->batch.size, true);
    images->stride[DNL_SLOT_A] = narrow->image;
    images->stride[DNL_SLOT_B] = matrix->image;
    for (int i = first_axis; i < DNL_AXES; i++) {
        space->dim[2 + i - first_axis].stride[DNL_SLOT_B] = matrix->tap[i];
        dnl_dim *pixels = dnl_add_dim(space, p->pixel[i].size, true);
        pixels->stride[DNL_SLOT_A] = narrow->pixel[i];
        pixels->stride[DNL_SLOT_B] = matrix->pixel[i];
    }
    if (p->groups > 1) { /* there is then one tap, whose dimension is free */
        dnl_split_off_groups(p, &space->dim[0], &space->dim[2]);
        space->dim[2].stride[DNL_SLOT_B] = matrix->input * p->inputs;
    }
}

/* The narrow tensor, as the src of a problem that only copies it. */
DNL_COLD static dnl_conv_problem dnl_pose_narrow(const dnl_conv_problem *p)
{
    dnl_conv_problem copy = *p;
    copy.route.a = p->route.dst;
    copy.src_type = p->dst_type;
    copy.inputs = p->outputs;
    copy.src_channel = p->channel.stride[DNL_SLOT_DST];
    copy.batch.stride[DNL_SLOT_A] = p->batch.stride[DNL_SLOT_DST];
    for (int i = 0; i < DNL_AXES; i++) {
        const dnl_dim *pixels = &p->pixel[i];
        dnl_axis same = {pixels->size, pixels->size, 1, 1, 1, 0, pixels->stride[DNL_SLOT_DST], 0};
        copy.axis[i] = same;
    }
    return copy;
}

/* Whether src is the unrolled matrix already. */
DNL_COLD static bool dnl_has_one_inner_tap(const dnl_conv_problem *p)
{
    for (int i = 0; i < DNL_AXES; i++)
        if (p->axis[i].taps > 1 || p->axis[i].stride > 1 || !dnl_meets_no_padding(&p->axis[i]))
            return false;
    return !p->batch.dynamic;
}

/* Adds the gradient as one product, if that is cheaper than the `rival`, or if there is none. Where
 * the narrow tensor's images lie apart, it is unrolled too, so that its pixels make one long k. */
DNL_COLD static bool dnl_try_gradient_product(dnl_setup *s, const dnl_conv_problem *p,
                                              const dnl_convolver *rival, dnl_space space,
                                              dnl_route route, dnl_output *out, dnl_unroller u[2])
{
    const double step = 100, bias = 1.2; /* of the driver, and a pass of its own for the bias */
    const dnl_cpu *cpu = s->backend->cpu;
    dnl_conv_problem narrow = dnl_pose_narrow(p);
    int64_t room = dnl_max(4 * cpu->l2_bytes, dnl_extent_of(&s->operands[route.dst].tensor).bytes);
    bool unrolls = rival && p->groups == 1;
    if (unrolls ? !dnl_plan_unroller(s, p, room, &u[0]) : rival && !dnl_has_one_inner_tap(p))
        return false;
    bool gathers = unrolls && p->batch.size > 1 &&
                   narrow.src_channel != dnl_type_size(narrow.src_type) &&
                   dnl_plan_unroller(s, &narrow, room, &u[1]);
    dnl_unrolled a = gathers ? u[1].matrix : dnl_src_as_matrix(&narrow);
    dnl_unrolled b = unrolls ? u[0].matrix : dnl_src_as_matrix(p);
    dnl_unrolled_gradient_space(p, &a, &b, &space);
    route.a = narrow.route.a;
    route.b = p->route.a;
    if (rival) {
        double cycles = dnl_price_contraction(s, space, route, out);
        cycles = unrolls ? cycles + u[0].cycles + (gathers ? u[1].cycles : 0)
                         : bias * cycles + step * (double)(p->groups * p->batch.size);
        if (cycles >= rival->cycles + dnl_reordering_cycles(cpu, p))
            return false;
    }
    route.a = gathers ? dnl_add_unroller(s, &u[1]) : route.a;
    route.b = unrolls ? dnl_add_unroller(s, &u[0]) : route.b;
    dnl_add_product(s, &space, 0, route, out);
    return true;
}

/* Returns the gradient whose sums also hold those of the narrow tensor alone, if there is one. */
DNL_COLD static dnl_gradient *dnl_add_weights_gradient(dnl_setup *s, const dnl_conv_layer *layer,
                                                       dnl_route route, dnl_output *out)
{
    const dnl_tensor *weights = &s->operands[route.dst].tensor;
    dnl_conv_problem p;
    dnl_pose_gradient(s, layer, layer->transposed ? route.a : route.b,
                      layer->transposed ? route.b : route.a, &p);
    if (dnl_elements(weights) == 0)
        return NULL;
    dnl_space space;
    dnl_start_space(&space, weights);
    dnl_attach_operands(s, &space, weights->rank);

    dnl_gradient_candidates *c =
        (dnl_gradient_candidates *)dnl_arena_take(&s->temporary, sizeof *c);
    if (!c)
        return NULL;
    const dnl_convolver *best =
        dnl_is_pointwise(layer) ? NULL : dnl_choose_gradient(s, &p, layer->direct, c);
    if (dnl_try_gradient_product(s, &p, best, space, route, out, c->unrollers))
        return NULL;

    dnl_gradient *g = dnl_add_gradient(s, best, c);
    if (!g)
        return NULL;
    space.dim[1].stride[DNL_SLOT_A] = g->step_bytes;
    for (int i = 0; i < DNL_AXES; i++)
        if (dnl_dim_of_axis(weights, i) >= 0)
            space.dim[dnl_dim_of_axis(weights, i)].stride[DNL_SLOT_A] = dnl_tap_bytes(g, i);
    dnl_gradient_space(g, &space);
    dnl_deliver_gradient(s, g, 0, &space, route, out);
    dnl_report_gradient(&s->op->info, g);
    return layer->transposed ? NULL : g;
}

/* `g` has the sums of diff_dst, or is null. A gradient with no inputs then makes just those. */
DNL_COLD static void dnl_add_conv_bias_gradient(dnl_setup *s, const dnl_conv_layer *layer,
                                                dnl_gradient *g, dnl_route route,
                                                const dnl_output *out)
{
    const dnl_tensor *diff = &s->operands[route.a].tensor, *bias = &s->operands[route.dst].tensor;
    dnl_space space;
    if (dnl_elements(bias) == 0)
        return;
    if (!g && !layer->dynamic) {
        dnl_start_space(&space, diff);
        for (int i = 0; i < diff->rank; i++) {
            space.dim[i].reduced = i != 1;
            space.dim[i].stride[DNL_SLOT_B] = space.dim[i].stride[DNL_SLOT_DST];
            space.dim[i].stride[DNL_SLOT_DST] = i == 1 ? dnl_byte_stride(bias, 0) : 0;
        }
        route.b = route.a;
        dnl_add_summation(s, &space, route, out);
        return;
    }
    if (!g) {
        dnl_conv_problem p;
        dnl_pose_gradient(s, layer, route.a, route.a, &p);
        p = dnl_pose_narrow(&p);
        p.inputs = 0;
        p.out_width = layer->transposed ? layer->wide : layer->narrow;
        dnl_gradient_candidates *c =
            (dnl_gradient_candidates *)dnl_arena_take(&s->temporary, sizeof *c);
        g = c ? dnl_add_gradient(s, dnl_choose_gradient(s, &p, true, c), c) : NULL;
    }
    if (g) {
        g->has_bias = true;
        if (g->add_box != dnl_add_depthwise_box)
            dnl_build_direct_gradient(s, g, true);
        dnl_start_space(&space, bias);
        dnl_gradient_space(g, &space);
        dnl_deliver_gradient(s, g, g->bias_offset, &space, route, out);
    }
}

#endif
