/* The forward pass and backward data: each becomes problems, which go to their cheapest methods.
 *
 * Going from a layer's wide tensor to its narrow one is the forward problem. Going the other way is
 * its adjoint: one forward problem for each phase of the strides, or else a scatter. */
#ifndef DNL_OPS_CONV_PASSES_H
#define DNL_OPS_CONV_PASSES_H

#include "../product.h"
#include "depthwise_plan.h"
#include "layer.h"
#include "scatter_plan.h"
#include "thin.h"
#include "unroll.h"
#include "winograd_plan.h"

/* What starting a method costs, beside its boxes. */
static const double dnl_cycles_a_convolver = 700;

typedef struct dnl_conv_candidates {
    dnl_direct direct, other_direct;
    dnl_thin thin;
    dnl_depthwise depthwise;
    dnl_winograd winograd;
    dnl_unroller unroller;
    dnl_scatter scatter, other_scatter;
} dnl_conv_candidates;

/* In a channels-first image, it is the taps along a row that lie side by side. If none meets
 * padding, they can stand in for the inputs, which become taps along z. */
DNL_COLD static bool dnl_exchange_inputs_and_taps(dnl_conv_problem *p)
{
    enum { FEWEST_TAPS = 3 };
    dnl_axis *z = &p->axis[DNL_Z], *x = &p->axis[DNL_X];
    if (x->taps < FEWEST_TAPS || x->dilation > 1 || x->src_stride != dnl_type_size(p->src_type) ||
        x->pad != 0 || dnl_meets_padding(x, x->in, 0, x->out) || p->dynamic_width ||
        p->groups > 1 || p->inputs == 0 || z->in != 1 || z->taps > 1 || z->out > 1 || z->pad != 0)
        return false;
    dnl_axis inputs = {p->inputs, 1, p->inputs, 1, 1, 0, p->src_channel, p->weights_input};
    int64_t window = (x->out > 1 ? x->stride : x->taps) * x->src_stride;
    dnl_axis windows = {x->out, x->out, 1, 1, 1, 0, window, 0};
    p->inputs = x->taps;
    p->src_channel = x->src_stride;
    p->weights_input = x->tap_stride;
    *z = inputs;
    *x = windows;
    return true;
}

DNL_COLD static const dnl_convolver *dnl_choose_convolver(dnl_setup *s, const dnl_conv_problem *p,
                                                          const dnl_output *out, bool direct,
                                                          dnl_conv_candidates *c)
{
    const dnl_convolver *best = &c->direct.base;
    c->direct.base.cycles = 0;
    dnl_try_direct(s, p, &c->direct, &c->other_direct);
    dnl_conv_problem exchanged = *p;
    if (dnl_exchange_inputs_and_taps(&exchanged))
        dnl_try_direct(s, &exchanged, &c->direct, &c->other_direct);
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
    dnl_dim *outputs = &space->dim[1], *groups = dnl_add_dim(space, p->groups, false);
    for (int slot = DNL_SLOT_DST; slot < DNL_MAX_SLOTS; slot++)
        groups->stride[slot] = outputs->stride[slot] * p->outputs;
    groups->stride[DNL_SLOT_A] = matrix->input * p->inputs;
    groups->stride[DNL_SLOT_B] = p->weights_group;
    outputs->size = p->outputs;
    outputs->stride[DNL_SLOT_B] = p->weights_output;
    space->dim[0].stride[DNL_SLOT_A] = matrix->image;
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

/* If no window meets the padding, src is the matrix already: windows and taps are just strides. */
DNL_COLD static bool dnl_view_windows(const dnl_conv_problem *p, dnl_unrolled *matrix)
{
    if (p->batch.dynamic || dnl_has_padding(p) ||
        p->axis[DNL_Z].pad | p->axis[DNL_Y].pad | p->axis[DNL_X].pad)
        return false;
    *matrix = dnl_src_as_matrix(p);
    for (int i = 0; i < DNL_AXES; i++) {
        const dnl_axis *axis = &p->axis[i];
        matrix->pixel[i] = axis->out > 1 ? axis->stride * axis->src_stride : 0;
        matrix->tap[i] = axis->taps > 1 ? axis->dilation * axis->src_stride : 0;
    }
    return true;
}

/* A product's own estimate supposes that src is dense, and that k is one run. */
DNL_COLD static double dnl_cycles_in_place(const dnl_setup *s, const dnl_conv_problem *p,
                                           double estimate)
{
    const double no_copy = 0.9, short_runs = 1.15, sparse = 3;
    const dnl_cpu *cpu = s->backend->cpu;
    bool channels_last = p->src_channel == dnl_type_size(p->src_type);
    double bytes = dnl_image_bytes(s, p),
           cycles = estimate * (dnl_conv_taps(p) > 1 ? short_runs : no_copy);
    if (!channels_last && p->axis[DNL_X].stride > 1 && bytes > (double)cpu->l1_bytes)
        cycles *= sparse;
    /* Each group is a pass over all of a channels-last image. */
    if (channels_last && p->groups > 1 && bytes > (double)cpu->l2_bytes)
        cycles += 2 * dnl_stream_cycles(cpu, bytes);
    return cycles;
}

/* Adds a problem as one product, if that is cheaper than the `rival`. The product reads src where
 * it is or unrolled, and live weights where they are, whereas every other method must first pack
 * them. */
DNL_COLD static bool dnl_try_product(dnl_setup *s, const dnl_conv_problem *p, double rival,
                                     const dnl_space *dst, dnl_output out, dnl_unroller *u)
{
    const dnl_cpu *cpu = s->backend->cpu;
    bool live = !dnl_is_constant(s, p->route.b), unrolls = false;
    double least = rival + dnl_cycles_a_convolver +
                   (live ? (double)p->groups * dnl_reordering_cycles(cpu, p) : 0);
    dnl_space best;
    best.rank = 0;
    for (int copies = 0; copies <= live; copies++) {
        dnl_space space = *dst;
        if (copies ? !dnl_plan_unroller(s, p, 4 * cpu->l2_bytes, u)
                   : !dnl_view_windows(p, &u->matrix))
            continue;
        dnl_unrolled_space(p, &u->matrix, &space);
        double cycles = dnl_price_contraction(s, space, p->route, &out);
        cycles = copies ? cycles + u->cycles : dnl_cycles_in_place(s, p, cycles);
        if (cycles < least) {
            least = cycles;
            best = space;
            unrolls = copies;
        }
    }
    if (best.rank == 0)
        return false;
    dnl_route route = p->route;
    route.a = unrolls ? dnl_add_unroller(s, u) : route.a;
    out.weights_sums = 0; /* it makes its own */
    dnl_add_product(s, &best, 0, route, &out);
    return true;
}

/* Adds an adjoint by scattering, if that is cheaper than its phases. */
DNL_COLD static bool dnl_try_scattering(dnl_setup *s, const dnl_conv_layer *layer,
                                        const dnl_conv_problem *whole, const dnl_output *out,
                                        dnl_conv_candidates *c)
{
    const dnl_cpu *cpu = s->backend->cpu;
    int64_t phases = dnl_count_phases(layer);
    if ((phases == 1 && dnl_adder_multiplies(whole)) ||
        !dnl_plan_scatter(s, whole, &c->scatter, &c->other_scatter))
        return false;
    /* The phases each make a pass over the tensors. Those along a channels-first row write the same
     * cache lines, which is dear once they come from memory. */
    const double far_bytes = 12 << 20;
    double bytes = dnl_image_bytes(s, whole), passes = dnl_smaller((double)phases / 4, 1);
    if (whole->axis[DNL_X].stride > 1 && bytes > far_bytes &&
        whole->channel.stride[DNL_SLOT_DST] > whole->pixel[DNL_X].stride[DNL_SLOT_DST])
        passes += 2;
    double rival =
        phases > 1 && bytes > (double)cpu->l2_bytes ? passes * dnl_stream_cycles(cpu, bytes) : 0;
    for (int64_t phase = 0; phase < phases && rival <= c->scatter.cycles; phase++) {
        dnl_conv_problem p = *whole;
        dnl_take_phase(&p, phase);
        rival += dnl_cycles_a_convolver +
                 dnl_choose_convolver(s, &p, out, layer->direct, c)->cycles +
                 (dnl_is_constant(s, p.route.b) ? 0 : dnl_reordering_cycles(cpu, &p));
    }

    if (rival <= c->scatter.cycles)
        return false;
    dnl_build_scatter(s, &c->scatter, out);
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
    whole.has_zero_point = out.src_zero;
    int64_t phases = adjoint ? dnl_count_phases(layer) : 1;
    bool as_forward = !adjoint || (phases == 1 && dnl_conv_taps(&whole) == 1);
    if (!as_forward && dnl_try_scattering(s, layer, &whole, &out, candidates))
        return;

    if (out.sum_type == DNL_S32) {
        out.weights_sums = dnl_add_slot(s, DNL_FROM_OP, DNL_NO_FIELD);
        s->operands[out.weights_sums].held.type = DNL_S32;
        whole.route.slots = s->op->slots;
    }
    for (int64_t phase = 0; phase < phases && !s->op->arena.failed; phase++) {
        p = whole;
        if (adjoint)
            dnl_take_phase(&p, phase);
        const dnl_convolver *best = dnl_choose_convolver(s, &p, &out, layer->direct, candidates);
        if (!as_forward ||
            !dnl_try_product(s, &p, best->cycles, &space, out, &candidates->unroller))
            dnl_build_convolver(s, best, &out, candidates);
    }
}

#endif
