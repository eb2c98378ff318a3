/* The forward pass and backward data: each becomes problems, which go to their cheapest methods.
 *
 * Going from a layer's wide tensor to its narrow one is the forward problem. Going the other way is
 * its adjoint: one forward problem for each phase of the strides. */
#ifndef DNL_OPS_CONV_PASSES_H
#define DNL_OPS_CONV_PASSES_H

#include "../product.h"
#include "depthwise.h"
#include "layer.h"
#include "thin.h"
#include "unroll.h"
#include "winograd_plan.h"

typedef struct dnl_conv_candidates {
    dnl_direct direct, other_direct;
    dnl_thin thin;
    dnl_depthwise depthwise;
    dnl_winograd winograd;
    dnl_unroller unroller;
} dnl_conv_candidates;

DNL_COLD static const dnl_convolver *dnl_choose_convolver(dnl_setup *s, const dnl_conv_problem *p,
                                                          const dnl_output *out, bool direct,
                                                          dnl_conv_candidates *c)
{
    const dnl_convolver *best = &c->direct.base;
    dnl_plan_direct(s, p, &c->direct, &c->other_direct);
    if (dnl_plan_thin(s, p, &c->thin) && c->thin.base.cycles < best->cycles)
        best = &c->thin.base;
    if (dnl_plan_depthwise(s, p, out, &c->depthwise) && c->depthwise.base.cycles < best->cycles)
        best = &c->depthwise.base;
    if (!direct && dnl_plan_winograd(s, p, &c->winograd) && c->winograd.base.cycles < best->cycles)
        best = &c->winograd.base;
    return best;
}

DNL_COLD static void dnl_build_convolver(dnl_setup *s, const dnl_convolver *best,
                                         const dnl_output *out, const dnl_conv_candidates *c)
{
    void *kept;
    if (best == &c->direct.base && (kept = dnl_keep_plan(s, best, sizeof c->direct)))
        dnl_build_direct(s, (dnl_direct *)kept, *out);
    if (best == &c->thin.base && (kept = dnl_keep_plan(s, best, sizeof c->thin)))
        dnl_build_thin(s, (dnl_thin *)kept, *out);
    if (best == &c->depthwise.base && (kept = dnl_keep_plan(s, best, sizeof c->depthwise)))
        dnl_build_depthwise(s, (dnl_depthwise *)kept, *out);
    if (best == &c->winograd.base && (kept = dnl_keep_plan(s, best, sizeof c->winograd)))
        dnl_build_winograd(s, (dnl_winograd *)kept, *out);
}

enum { DNL_MAX_PHASES = 4096 }; /* each has its own kernels */

DNL_COLD static int64_t dnl_count_phases(const dnl_conv_layer *layer)
{
    int64_t phases = 1;
    for (int i = 0; i < DNL_AXES; i++)
        phases *= dnl_min(layer->axis[i].stride, layer->axis[i].in);
    return phases;
}

/* Narrows `p`, a copy of the whole adjoint, to its phase with the given number. */
DNL_COLD static void dnl_take_phase(dnl_conv_problem *p, int64_t number)
{
    for (int i = DNL_X; i >= 0; i--) {
        dnl_axis forward = p->axis[i], *axis = &p->axis[i];
        int64_t phase = dnl_next_digit(&number, dnl_min(forward.stride, forward.in));
        p->offset[DNL_SLOT_B] += dnl_phase_of_adjoint(&forward, phase, axis);
        p->inputs = axis->taps ? p->inputs : 0;
        axis->taps = dnl_max(axis->taps, 1);
        p->pixel[i].size = axis->out;
        for (int slot = DNL_SLOT_DST; slot < DNL_MAX_SLOTS; slot++) {
            p->offset[slot] += phase * p->pixel[i].stride[slot];
            p->pixel[i].stride[slot] *= axis->out > 1 ? forward.stride : 0;
        }
        if (i == DNL_X) {
            p->out_width.plus += forward.stride - 1 - phase;
            p->out_width.over = forward.stride;
        }
    }
}

/* Makes dst's space that of the product of the matrix and the weights. */
DNL_COLD static void dnl_unrolled_space(const dnl_conv_problem *p, const dnl_unrolled *matrix,
                                        dnl_space *space)
{
    int first_axis = DNL_AXES + 2 - space->rank;
    space->dim[0].stride[DNL_SLOT_A] = matrix->image;
    space->dim[1].stride[DNL_SLOT_B] = p->weights_output;
    dnl_dim *inputs = dnl_add_dim(space, p->inputs, true);
    inputs->stride[DNL_SLOT_A] = matrix->input;
    inputs->stride[DNL_SLOT_B] = p->weights_input;
    for (int i = first_axis; i < DNL_AXES; i++) {
        space->dim[2 + i - first_axis].stride[DNL_SLOT_A] = matrix->pixel[i];
        dnl_dim *taps = dnl_add_dim(space, p->axis[i].taps, true);
        taps->stride[DNL_SLOT_A] = matrix->tap[i];
        taps->stride[DNL_SLOT_B] = p->axis[i].tap_stride;
    }
}

/* Adds a pointwise problem as a product, unless it would do better by another method. A product of
 * integers keeps its orientation, so it suits only a channels-last dst. There, a few channels of
 * floats may do better with pixels in the lanes. */
DNL_COLD static bool dnl_try_pointwise(dnl_setup *s, const dnl_conv_problem *p, dnl_space *space,
                                       dnl_output *out, dnl_thin *thin)
{
    int rank = space->rank;
    bool channels_last = s->operands[p->route.dst].tensor.strides[1] == 1;
    if (!channels_last && out->sum_type == DNL_S32)
        return false;
    dnl_unrolled matrix = dnl_src_as_matrix(p);
    dnl_unrolled_space(p, &matrix, space);
    if (channels_last && p->outputs < s->backend->lanes && dnl_plan_thin(s, p, thin) &&
        thin->base.cycles <= dnl_price_contraction(s, *space, p->route, out))
        return false;
    dnl_add_product(s, space, rank, p->route, out);
    return true;
}

/* Every other method must first pack live weights. Adds the problem unrolled, if that
 * saves more. */
DNL_COLD static bool dnl_try_unrolling(dnl_setup *s, const dnl_convolver *rival, dnl_space *space,
                                       dnl_output *out, dnl_unroller *u)
{
    const dnl_conv_problem *p = &rival->problem;
    int64_t l2 = s->backend->cpu->l2_bytes;
    if (dnl_is_constant(s, p->route.b) || !dnl_plan_unroller(s, p, 4 * l2, u))
        return false;
    int rank = space->rank;
    dnl_route route = p->route;
    dnl_unrolled_space(p, &u->matrix, space);
    if (u->cycles + dnl_price_contraction(s, *space, route, out) >=
        rival->cycles + dnl_reordering_cycles(s->backend->cpu, p))
        return false;
    route.a = dnl_add_unroller(s, u);
    dnl_add_product(s, space, rank, route, out);
    return true;
}

/* Adds the stages that write the slot route.dst from route.a, with the weights in route.b. */
DNL_COLD static void dnl_add_conv(dnl_setup *s, const dnl_conv_layer *layer, bool adjoint,
                                  dnl_route route, dnl_output out)
{
    const dnl_tensor *to = &s->operands[route.dst].tensor;
    if (dnl_elements(to) == 0)
        return;
    dnl_space space;
    dnl_start_space(&space, to);
    dnl_attach_operands(s, &space, to->rank);
    dnl_conv_problem whole, p;
    dnl_pose_conv(layer, &s->operands[route.a].tensor, to, &space, adjoint, &whole);

    dnl_conv_candidates *candidates =
        (dnl_conv_candidates *)dnl_arena_take(&s->temporary, sizeof *candidates);
    if (!candidates)
        return;

    whole.route = route;
    bool pointwise = dnl_is_pointwise(layer);
    if (pointwise && dnl_try_pointwise(s, &whole, &space, &out, &candidates->thin))
        return;

    if (out.sum_type == DNL_S32) {
        out.weights_sums = dnl_add_slot(s, DNL_FROM_OP, DNL_NO_FIELD);
        s->operands[out.weights_sums].held.type = DNL_S32;
        whole.route.slots = s->op->slots;
    }
    int64_t phases = adjoint ? dnl_count_phases(layer) : 1;
    for (int64_t phase = 0; phase < phases && !s->op->arena.failed; phase++) {
        p = whole;
        if (adjoint)
            dnl_take_phase(&p, phase);
        const dnl_convolver *best = dnl_choose_convolver(s, &p, &out, layer->direct, candidates);
        if (adjoint || pointwise ||
            !dnl_try_unrolling(s, best, &space, &out, &candidates->unroller))
            dnl_build_convolver(s, best, &out, candidates);
    }
}

#endif
