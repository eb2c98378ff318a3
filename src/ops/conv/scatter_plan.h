/* Chooses the window and the layout of a scattering adjoint by estimated cycles, and builds it. */
#ifndef DNL_OPS_CONV_SCATTER_PLAN_H
#define DNL_OPS_CONV_SCATTER_PLAN_H

#include "forward_plan.h"
#include "scatter.h"
#include "weights.h"

static inline bool dnl_adder_multiplies(const dnl_conv_problem *p)
{
    return p->inputs == 1 && p->groups > 1;
}

/* ---- The window ------------------------------------------------------------------------------ */

/* Appends a dense buffer to a worker's scratch. Its sizes are not yet known to be reasonable, so it
 * returns the bytes as a double, and the strides stop growing where they would be far too large. */
DNL_COLD static double dnl_lay_out_window(dnl_scatter *c, const int64_t size[DNL_WINDOW_LOOPS],
                                          int element, dnl_window_buffer *buffer)
{
    enum { CROWDING_BYTES = 512 };
    static const uint8_t orders[][DNL_WINDOW_LOOPS] = {
        {DNL_X, DNL_Y, DNL_Z, DNL_IMAGES, DNL_TAPS, DNL_CHANNELS, DNL_GROUPS},
        {DNL_CHANNELS, DNL_GROUPS, DNL_TAPS, DNL_X, DNL_Y, DNL_Z, DNL_IMAGES},
        {DNL_TAPS, DNL_CHANNELS, DNL_GROUPS, DNL_X, DNL_Y, DNL_Z, DNL_IMAGES}};
    double bytes = element;
    for (int i = 0; i < DNL_WINDOW_LOOPS; i++) {
        int loop = orders[c->order][i];
        bool next_line = loop == (c->order == DNL_PIXELS_INNERMOST ? (int)DNL_TAPS : (int)DNL_X);
        buffer->stride[loop] = (int64_t)bytes;
        if (next_line && buffer->stride[loop] % CROWDING_BYTES == 0)
            buffer->stride[loop] += DNL_CACHE_LINE;
        bytes = dnl_smaller((double)buffer->stride[loop] * (double)size[loop], INT32_MAX);
    }
    buffer->offset = c->worker_bytes;
    buffer->bytes = dnl_round_up((int64_t)bytes, DNL_CACHE_LINE);
    c->worker_bytes += buffer->bytes;
    return bytes;
}

/* Fills in all that follows from `made`. */
DNL_COLD static void dnl_shape_window(dnl_scatter *c)
{
    const dnl_conv_problem *p = &c->problem;
    int64_t size[DNL_WINDOW_LOOPS];
    c->windows = 1;
    for (int loop = 0; loop < DNL_WINDOW_LOOPS; loop++) {
        int64_t made = c->made[loop], count = dnl_div_up(c->total[loop], made);
        c->windows *= count;
        c->taken[loop] = size[loop] = made;
        if (loop >= DNL_AXES)
            continue;
        const dnl_axis *axis = &p->axis[loop];
        c->taken[loop] =
            dnl_min(dnl_div_up(made + (axis->taps - 1) * axis->dilation, axis->stride), axis->out);
        /* The sums reach furthest beyond dst in the first window or in the last. */
        for (int last = 0; last < 2; last++) {
            int64_t dst = last * (count - 1) * made;
            dnl_window_start at = dnl_start_of_window(c, loop, dst);
            int64_t end = at.first_tap + dnl_patch_extent(axis, false, c->taken[loop]);
            size[loop] = dnl_max(size[loop], dnl_max(end, dst + made) - at.sums);
        }
    }
    c->worker_bytes = 0;
    size[DNL_TAPS] = 1;
    dnl_lay_out_window(c, size, 4, &c->sums);

    /* A product takes src in any layout, but only in a copy do small images make one long run. */
    c->copy = c->src;
    memcpy(size, c->taken, sizeof size);
    size[DNL_CHANNELS] = p->inputs;
    size[DNL_TAPS] = 1;
    if (c->order != DNL_PIXELS_INNERMOST && p->src_channel != dnl_type_size(p->src_type) &&
        (dnl_adder_multiplies(p) || c->made[DNL_IMAGES] > 1))
        dnl_lay_out_window(c, size, dnl_type_size(p->src_type), &c->copy);
    c->products = c->copy;
    c->products.stride[DNL_CHANNELS] = c->products.stride[DNL_TAPS] = 0;
    if (!dnl_adder_multiplies(p))
        dnl_lay_out_window(c, c->taken, 4, &c->products);
}

/* Makes each cut in turn, until the buffers have about `budget` bytes. */
DNL_COLD static void dnl_size_window(dnl_scatter *c, int64_t budget, int lanes)
{
    memcpy(c->made, c->total, sizeof c->made);
    dnl_shape_window(c);
    for (int i = 0; i < DNL_CUTS; i++) {
        int loop = c->cut[i];
        int64_t unit = loop < DNL_AXES      ? c->problem.axis[loop].stride
                       : loop == DNL_IMAGES ? 1
                                            : (int64_t)lanes;
        if (loop == DNL_GROUPS && !dnl_adder_multiplies(&c->problem))
            continue; /* one product has all their weights */
        while (c->worker_bytes > budget && c->made[loop] > unit) {
            double share = dnl_smaller((double)budget / (double)c->worker_bytes, 0.9);
            c->made[loop] =
                dnl_even_block(c->total[loop], (int64_t)(share * (double)c->made[loop]), unit);
            dnl_shape_window(c);
        }
    }
}

/* ---- Its steps, as spaces -------------------------------------------------------------------- */

/* All the loops but the taps', from one buffer to another. */
DNL_COLD static void dnl_window_space(const int64_t size[DNL_WINDOW_LOOPS],
                                      const dnl_window_buffer *from, const dnl_window_buffer *to,
                                      dnl_space *space)
{
    for (space->rank = 0; space->rank < DNL_TAPS; space->rank++) {
        int loop = space->rank;
        space->dim[loop] = dnl_copy_dim(size[loop], from->stride[loop], to->stride[loop]);
    }
}

DNL_COLD static void dnl_copying_space(const dnl_scatter *c, dnl_space *space)
{
    dnl_window_space(c->taken, &c->src, &c->copy, space);
    space->dim[DNL_CHANNELS].size = c->problem.inputs;
}

DNL_COLD static void dnl_multiplying_space(const dnl_scatter *c, dnl_space *space)
{
    const dnl_conv_problem *p = &c->problem;
    dnl_window_space(c->taken, &c->copy, &c->products, space);
    space->dim[DNL_GROUPS].stride[DNL_SLOT_B] = p->weights_group;
    space->dim[DNL_CHANNELS].stride[DNL_SLOT_A] = 0;
    space->dim[DNL_CHANNELS].stride[DNL_SLOT_B] = p->weights_output;
    dnl_dim *inputs = dnl_add_dim(space, p->inputs, true);
    inputs->stride[DNL_SLOT_A] = c->copy.stride[DNL_CHANNELS];
    inputs->stride[DNL_SLOT_B] = p->weights_input;
    for (int64_t i = DNL_X, step = c->products.stride[DNL_TAPS]; i >= 0; i--) {
        dnl_dim *taps = dnl_add_dim(space, p->axis[i].taps, false);
        taps->stride[DNL_SLOT_B] = p->axis[i].tap_stride;
        taps->stride[DNL_SLOT_DST] = step;
        step *= taps->size;
    }
}

DNL_COLD static void dnl_adding_space(const dnl_scatter *c, dnl_space *space)
{
    const dnl_conv_problem *p = &c->problem;
    dnl_window_space(c->taken, &c->products, &c->sums, space);
    for (int i = 0; i < DNL_AXES; i++)
        space->dim[i].stride[DNL_SLOT_DST] *= p->axis[i].stride;
    if (dnl_adder_multiplies(p)) {
        space->dim[DNL_GROUPS].stride[DNL_SLOT_B] = 4 * p->outputs;
        space->dim[DNL_CHANNELS].stride[DNL_SLOT_B] = 4;
    }
}

/* It has no elements if one of the `short_cuts` never is. */
DNL_COLD static void dnl_finishing_space(const dnl_scatter *c, int short_cuts, dnl_space *space)
{
    dnl_window_space(c->made, &c->sums, &c->sums, space);
    for (int loop = 0; loop < space->rank; loop++)
        for (int slot = DNL_SLOT_DST; slot < DNL_MAX_SLOTS; slot++)
            space->dim[loop].stride[slot] = dnl_window_dim(&c->problem, loop)->stride[slot] *
                                            (loop == DNL_GROUPS ? c->problem.outputs : 1);
    for (int i = 0; i < DNL_CUTS; i++)
        if (short_cuts >> i & 1)
            space->dim[c->cut[i]].size = c->total[c->cut[i]] % c->made[c->cut[i]];
}

/* ---- Planning -------------------------------------------------------------------------------- */

DNL_COLD static dnl_route dnl_route_to_products(const dnl_conv_problem *p)
{
    dnl_route route = {p->route.a, p->route.b, DNL_SLOT_DST, DNL_SLOT_FREE, DNL_NO_SLOT};
    return route;
}

DNL_COLD static double dnl_scatter_cycles(dnl_setup *s, const dnl_scatter *c)
{
    const dnl_conv_problem *p = &c->problem;
    const dnl_backend *backend = s->backend;
    const double small_maps = 1.2; /* they seldom reach full speed */
    dnl_space space;
    dnl_adding_space(c, &space);
    double cycles = (double)c->taken[DNL_TAPS] * dnl_map_cycles(backend, &space, DNL_F32, 4) +
                    (double)c->sums.bytes / (4 * backend->lanes);
    dnl_finishing_space(c, 0, &space);
    cycles += dnl_map_cycles(backend, &space, DNL_F32, dnl_type_size(p->dst_type));
    dnl_copying_space(c, &space);
    if (c->copy.bytes)
        cycles += dnl_map_cycles(backend, &space, p->src_type, dnl_type_size(p->src_type));
    dnl_output plain = dnl_plain_output(s, DNL_F32, DNL_F32);
    dnl_multiplying_space(c, &space);
    if (!dnl_adder_multiplies(p))
        cycles += dnl_price_contraction(s, space, dnl_route_to_products(p), &plain);
    if (c->worker_bytes > backend->cpu->l2_bytes * 3 / 4)
        cycles += 2 * dnl_stream_cycles(backend->cpu, (double)c->worker_bytes);
    /* Nothing is prefetched, so tensors that outgrow L2 are waited for. */
    double bytes = dnl_image_bytes(s, p);
    return small_maps * cycles * (double)c->windows +
           (bytes > (double)backend->cpu->l2_bytes ? dnl_stream_cycles(backend->cpu, bytes) : 0);
}

/* `p` is a whole adjoint. Returns false if it does not suit. `other` is room to work in. */
DNL_COLD static bool dnl_plan_scatter(dnl_setup *s, const dnl_conv_problem *p, dnl_scatter *best,
                                      dnl_scatter *other)
{
    const int64_t l2 = s->backend->cpu->l2_bytes, most_bytes = 4 * l2;
    dnl_scatter *c = other;
    if (dnl_is_integer(p->src_type) || p->batch.dynamic || p->inputs == 0)
        return false;
    DNL_CLEAR(*c);
    c->problem = *p;

    for (int i = DNL_X; i >= 0; i--) {
        c->total[i] = p->axis[i].in;
        c->src.stride[i] = p->axis[i].src_stride;
        c->cut[2] = i == DNL_X || c->total[i] > 1 ? i : c->cut[2];
    }
    c->total[DNL_IMAGES] = p->batch.size;
    c->total[DNL_GROUPS] = p->groups;
    c->total[DNL_CHANNELS] = p->outputs;
    c->total[DNL_TAPS] = dnl_conv_taps(p);
    c->src.stride[DNL_IMAGES] = p->batch.stride[DNL_SLOT_A];
    c->problem.batch.stride[DNL_SLOT_A] = 0; /* it moves only the epilogue's slots */
    c->src.stride[DNL_GROUPS] = p->inputs * p->src_channel;
    c->src.stride[DNL_CHANNELS] = p->src_channel;

    double least = 0;
    /* The product reads live weights where they are, so a window can take some of their channels.
     */
    bool may_cut_channels = !dnl_is_constant(s, p->route.b) && !dnl_adder_multiplies(p) &&
                            p->outputs > s->backend->lanes;
    for (int way = 0; way < DNL_WINDOW_ORDERS * (1 + may_cut_channels); way++) {
        bool channels_first = way >= DNL_WINDOW_ORDERS;
        c->order = (dnl_window_order)(way % DNL_WINDOW_ORDERS);
        c->cut[0] = channels_first ? DNL_CHANNELS : DNL_IMAGES;
        c->cut[1] = channels_first ? DNL_IMAGES : DNL_GROUPS;
        /* Larger windows leave the cache, but pass over the weights less often. */
        for (int64_t budget = l2 / 8; budget <= most_bytes; budget *= 3) {
            dnl_size_window(c, budget, s->backend->lanes);
            if (c->worker_bytes > most_bytes)
                break;
            c->cycles = dnl_scatter_cycles(s, c);
            /* Threads do best with windows of their own, but the choice must not depend on them. */
            bool uneven = c->windows % 2 && c->windows < 4 && c->cycles > 4 * dnl_cycles_a_worker;
            double score = c->cycles * (uneven ? 1.15 : 1);
            if (least == 0 || score < least) {
                least = score;
                *best = *c;
            }
            if (c->windows == 1)
                break;
        }
    }
    return least > 0;
}

/* ---- Building -------------------------------------------------------------------------------- */

DNL_COLD static void dnl_add_to_sums(dnl_program *p, dnl_value x, const void *problem)
{
    const dnl_conv_problem *conv = (const dnl_conv_problem *)problem;
    dnl_series sums = {DNL_SLOT_DST, 0, 0}, weights = {DNL_SLOT_B, 0, 0};
    if (dnl_adder_multiplies(conv)) {
        x = dnl_lane_widen(p, conv->src_type, x);
        dnl_value sum = dnl_load_item(p, sums, 0);
        x = dnl_lane_fma(p, x, dnl_load_item(p, weights, 0), sum);
    } else {
        x = dnl_lane_add(p, x, dnl_load_item(p, sums, 0));
    }
    dnl_store_item(p, sums, 0, x);
}

/* Adds the stage that copies the weights to [tap][group][output], and returns the copy's slot. */
DNL_COLD static int dnl_add_weights_by_tap(dnl_setup *s, const dnl_conv_problem *p)
{
    const int64_t tap = 4 * p->groups * p->outputs, row = p->axis[DNL_X].taps * tap;
    const int64_t strides[] = {p->axis[DNL_Y].taps * row, row, tap, 0, 4, 4 * p->outputs};
    bool constant = dnl_is_constant(s, p->route.b);
    int slot = dnl_add_intermediate(s, dnl_conv_taps(p) * tap, constant);
    int from = constant ? (int)DNL_SLOT_NEW : p->route.b;
    dnl_route route = {from, from, slot, DNL_SLOT_FREE, constant ? p->route.b : (int)DNL_NO_SLOT};
    dnl_space space;
    dnl_weights_space(p, strides, &space);
    dnl_map_program program = {p->weights_type, dnl_store_as_f32, &p->weights_type};
    dnl_add_mapper(s, &space, route, program);
    return slot;
}

/* Builds the product as any op would, and takes its running stage, which comes last, off the op's
 * list. Returns the scratch that it needs. */
DNL_COLD static int64_t dnl_build_window_product(dnl_setup *s, dnl_scatter *c)
{
    dnl_space space;
    dnl_multiplying_space(c, &space);
    dnl_output plain = dnl_plain_output(s, DNL_F32, DNL_F32);
    dnl_problem problem;
    dnl_contraction *product =
        dnl_plan_contraction(s, &space, dnl_route_to_products(&c->problem), &plain, &problem);
    if (product)
        dnl_build_contraction(s, product, &problem, &plain);
    if (s->op->arena.failed)
        return 0;
    dnl_stage **link = &s->op->stages;
    while ((*link)->next)
        link = &(*link)->next;
    c->product = *link;
    *link = NULL;
    s->last_stage = link;
    s->op->shortcut.kernel = NULL;
    return s->stage_scratch;
}

DNL_COLD static void dnl_build_scatter(dnl_setup *s, const dnl_scatter *plan, const dnl_output *out)
{
    dnl_scatter *c = (dnl_scatter *)dnl_keep(s, sizeof *c);
    if (!c)
        return;
    *c = *plan;
    const dnl_conv_problem *p = &c->problem;
    /* The workers share out the windows, or if those are too few, each window's steps. */
    int workers = s->workers;
    c->workers = dnl_workers_for(c->cycles, workers);
    if (c->windows % c->workers != 0 && c->windows < 2 * (int64_t)c->workers)
        c->workers = 1;
    s->workers = c->workers > 1 ? 1 : workers;

    bool multiplies = dnl_adder_multiplies(p);
    c->weights_slot = multiplies ? dnl_add_weights_by_tap(s, p) : p->route.b;
    c->product_scratch = c->worker_bytes;
    if (!multiplies)
        c->worker_bytes += dnl_round_up(dnl_build_window_product(s, c), DNL_CACHE_LINE);

    dnl_space space;
    dnl_route route = {DNL_SLOT_A, DNL_SLOT_B, DNL_SLOT_DST, DNL_SLOT_FREE, DNL_NO_SLOT};
    dnl_map_program copy = {p->src_type, dnl_store_unchanged, &p->src_type};
    dnl_map_program add = {multiplies ? p->src_type : DNL_F32, dnl_add_to_sums, p};
    dnl_map_program finish = {DNL_F32, dnl_finish_sum, out};
    dnl_copying_space(c, &space);
    c->copier = c->copy.bytes ? dnl_build_mapper(s, &space, route, copy) : NULL;
    dnl_adding_space(c, &space);
    c->adder = dnl_build_mapper(s, &space, route, add);
    route.slots = p->route.slots;
    for (int i = 0; i < DNL_COUNT(c->finishers); i++) {
        dnl_finishing_space(c, i, &space);
        c->finishers[i] = dnl_build_mapper(s, &space, route, finish);
    }
    s->workers = workers;
    dnl_add_stage(s, dnl_run_scatter, c, DNL_NO_SLOT, c->workers * c->worker_bytes);

    dnl_info *info = &s->op->info;
    if (multiplies) {
        info->mr = info->splits = 1;
        info->nr = s->backend->lanes;
        info->mc = c->taken[DNL_Z] * c->taken[DNL_Y] * c->taken[DNL_X];
        info->nc = c->taken[DNL_GROUPS] * p->outputs;
        info->kc = 1;
    }
    info->algorithm = "scatter";
    info->tasks = c->windows;
}

#endif
