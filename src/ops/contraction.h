/* Adds a contraction to an op: dst = output(the sum of A * B over a space's reduced dimensions).
 *
 * A dimension along which B stays still can be m, and one along which A does can be n. One of each,
 * and one reduced dimension, go to the kernels. The driver counts through the rest. */
#ifndef DNL_OPS_CONTRACTION_H
#define DNL_OPS_CONTRACTION_H

#include "driver.h"
#include "output.h"

/* ---- From a space to a problem --------------------------------------------------------------- */

/* The best of the dimensions of one kind along which the slot `still` does not move, or -1. A
 * dynamic one must be taken. Otherwise long is good, and dense in the slot `dense` is better. */
DNL_COLD static int dnl_best_dim(const dnl_space *space, bool reduced, int still, int dense,
                                 int size)
{
    int best = -1;
    int64_t best_score = -1;
    for (int i = 0; i < space->rank; i++) {
        const dnl_dim *dim = &space->dim[i];
        int64_t score = dim->size * (dim->stride[dense] == size ? 8 : 1);
        if (dim->dynamic || dim->size == 0)
            score = INT64_MAX;
        if (dim->reduced == reduced && (reduced || dim->stride[still] == 0) && score > best_score) {
            best = i;
            best_score = score;
        }
    }
    return best;
}

static dnl_type dnl_slot_type(const dnl_setup *s, const dnl_route *route, int slot)
{
    return s->operands[slot == DNL_SLOT_NEW ? route->constant : slot].tensor.type;
}

DNL_COLD static dnl_factor dnl_factor_of(const dnl_setup *s, const dnl_contraction *c, int side,
                                         const dnl_dim *lines)
{
    int slot = side == DNL_SLOT_A ? c->route.a : c->route.b;
    dnl_type type = dnl_slot_type(s, &c->route, slot);
    int size = dnl_type_size(type);
    /* A single line, or a single step along k, is as good as adjacent. */
    dnl_factor factor = {dnl_view_of(type, lines->size > 1 ? lines->stride[side] : size,
                                     c->k.size > 1 ? c->k.stride[side] : size),
                         dnl_is_constant(s, slot)};
    return factor;
}

/* Sums up c's dimensions for the planner. */
DNL_COLD static void dnl_fill_problem(const dnl_setup *s, const dnl_contraction *c,
                                      const dnl_output *out, dnl_problem *p)
{
    p->m = c->m.size;
    p->n = c->n.size;
    p->k = c->k.size;
    p->batch = dnl_points(&c->batch, NULL);
    p->k_batch = dnl_points(&c->k_batch, NULL);
    p->a = dnl_factor_of(s, c, DNL_SLOT_A, &c->m);
    p->b = dnl_factor_of(s, c, DNL_SLOT_B, &c->n);
    p->dst_size = dnl_type_size(out->type);
    p->dst_row = c->m.stride[DNL_SLOT_DST];
    p->dst_col = c->n.stride[DNL_SLOT_DST];

    p->strided_operands = p->strided_down = 0;
    p->woven = true;
    for (int slot = DNL_SLOT_DST; slot < c->route.slots; slot++) {
        int64_t row = c->m.stride[slot], col = c->n.stride[slot];
        p->strided_operands += col < 0 || col > 4;
        p->strided_down += row < 0 || row > 4;
        p->woven &= col == p->m * row || slot == out->bias;
    }
    p->any_m = c->m.dynamic;
    p->any_k = c->k.dynamic;
    p->may_narrow = s->options->math == DNL_MATH_BF16 && c->route.dst == DNL_SLOT_DST;
    p->may_shift = p->may_regroup = true;
    p->ungrouped = false;
}

/* Shares out the space's dimensions among c's m, n, k, batch and k_batch. */
DNL_COLD static void dnl_pose_problem(const dnl_setup *s, const dnl_space *space,
                                      const dnl_output *out, dnl_contraction *c, dnl_problem *p)
{
    dnl_space *rest = &c->batch;
    int a_size = dnl_type_size(dnl_slot_type(s, &c->route, c->route.a));
    *rest = *space;
    c->m = dnl_remove_dim(rest, dnl_best_dim(rest, false, DNL_SLOT_B, DNL_SLOT_PARTIAL, -1));
    c->n = dnl_remove_dim(
        rest, dnl_best_dim(rest, false, DNL_SLOT_A, DNL_SLOT_DST, dnl_type_size(out->type)));
    c->k = dnl_remove_dim(rest, dnl_best_dim(rest, true, DNL_SLOT_A, DNL_SLOT_A, a_size));
    c->k_batch.rank = 0;
    for (int i = rest->rank - 1; i >= 0; i--) {
        if (rest->dim[i].reduced) {
            c->k_batch.dim[c->k_batch.rank] = dnl_remove_dim(rest, i);
            c->k_batch.rank += c->k.size > 0;
        }
    }
    dnl_fill_problem(s, c, out, p);
}

/* Exchanges the factors: the transpose of dst is B^T * A^T. */
DNL_COLD static void dnl_swap_factors(dnl_space *space, dnl_route *route)
{
    int a = route->a;
    route->a = route->b;
    route->b = a;
    for (int i = 0; i < space->rank; i++) {
        int64_t *stride = space->dim[i].stride, first = stride[DNL_SLOT_A];
        stride[DNL_SLOT_A] = stride[DNL_SLOT_B];
        stride[DNL_SLOT_B] = first;
    }
}

/* Prices the product both ways round, and poses the cheaper. */
DNL_COLD static void dnl_orient(const dnl_setup *s, dnl_space *space, const dnl_output *out,
                                dnl_contraction *c, dnl_problem *p)
{
    dnl_pose_problem(s, space, out, c, p);
    c->plan = dnl_choose_method(s->backend, p);
    /* Only rows can vary in number. And in a product of integers, only src can be shifted. */
    bool must_swap = c->n.dynamic;
    if (p->any_m || (out->sum_type == DNL_S32 && c->route.dst == DNL_SLOT_DST))
        return;
    dnl_swap_factors(space, &c->route);
    dnl_pose_problem(s, space, out, c, p);
    dnl_plan swapped = dnl_choose_method(s->backend, p);
    if (must_swap || swapped.cycles < 0.99 * c->plan.cycles) {
        c->plan = swapped;
        return;
    }
    dnl_swap_factors(space, &c->route);
    dnl_pose_problem(s, space, out, c, p);
}

/* ---- Factors --------------------------------------------------------------------------------- */

/* The stage that packs a constant factor: once for each point of the dimensions that it moves
 * along. */
typedef struct dnl_prepack {
    int slot;
    const dnl_packer *packer;
    dnl_space points; /* slot A is the user's copy, and slot B the packed one */
} dnl_prepack;

DNL_COLD static void dnl_run_prepack(const void *plan, const dnl_frame *frame)
{
    const dnl_prepack *pre = (const dnl_prepack *)plan;
    for (int64_t point = 0; point < dnl_points(&pre->points, NULL); point++) {
        char *copies[] = {frame->call.slot[DNL_SLOT_NEW], frame->call.slot[pre->slot]};
        dnl_move_to_point(copies, 2, &pre->points, point, frame);
        dnl_pack(pre->packer, copies[0], copies[1], pre->packer->lines, pre->packer->k);
    }
}

/* Adds that stage, and gives the contraction the strides of the packed copy. */
DNL_COLD static void dnl_prepack_side(dnl_setup *s, dnl_contraction *c, int index, dnl_side *side)
{
    dnl_prepack *pre = (dnl_prepack *)dnl_keep(s, sizeof *pre);
    if (!pre)
        return;
    pre->slot = index == DNL_SLOT_A ? c->route.a : c->route.b;
    pre->packer = &side->packer;
    int64_t bytes = dnl_packed_bytes(&side->packer, side->packer.lines);
    for (int i = c->batch.rank + c->k_batch.rank - 1; i >= 0; i--) {
        dnl_dim *dim = i < c->batch.rank ? &c->batch.dim[i] : &c->k_batch.dim[i - c->batch.rank];
        if (dim->stride[index] == 0)
            continue;
        dnl_dim *point = dnl_add_dim(&pre->points, dim->size, false);
        point->stride[DNL_SLOT_A] = dim->stride[index];
        point->stride[DNL_SLOT_B] = dim->stride[index] = bytes;
        bytes *= dim->size;
    }
    s->op->bindings[pre->slot].memory = dnl_keep_buffer(s, bytes);
    dnl_add_stage(s, dnl_run_prepack, pre, pre->slot, 0);
}

/* Returns the view that the kernels get. */
DNL_COLD static dnl_view dnl_build_side(dnl_setup *s, dnl_contraction *c, const dnl_problem *p,
                                        int index)
{
    const dnl_plan *plan = &c->plan;
    dnl_format format = plan->tile.format;
    bool is_a = index == DNL_SLOT_A;
    dnl_side *side = is_a ? &c->a : &c->b;
    dnl_access access = is_a ? plan->a : plan->b;
    side->source = (is_a ? p->a : p->b).view;
    if (access == DNL_READ_IN_PLACE || p->k == 0) {
        side->source = dnl_view_in_groups(side->source, format.group);
        return side->source;
    }

    dnl_packer *packer = &side->packer;
    packer->from = side->source;
    packer->lines = is_a ? p->m : p->n;
    packer->k = p->k;
    packer->granule = dnl_granule(&plan->tile);
    side->staged = access == DNL_STAGE_BLOCKS;
    packer->block_k = side->staged ? plan->kc : p->k;
    packer->any_k = p->any_k && side->staged;
    if (is_a) /* each chunk may be a panel, and only a panel's k can vary */
        packer->width = packer->any_k || dnl_stages_a_as_panels(p, plan) ? (int)plan->chunk : 0;
    else
        packer->width = plan->method == DNL_METHOD_DOT ? 0 : plan->tile.nr;
    packer->joined = is_a && dnl_joins_rows(p, plan) && packer->block_k == p->k;
    dnl_lay_out_pack(packer, is_a ? format.a : format.b, format.group, s->backend->lanes);
    dnl_build_packer(s->backend, packer);

    if (side->staged) {
        side->buffer = dnl_max(c->worker_bytes, DNL_CACHE_LINE);
        c->worker_bytes = side->buffer + dnl_packed_bytes(packer, is_a ? plan->chunk : plan->nc);
    } else {
        side->source = packer->to;
        side->source_width = packer->width;
        if (!c->has_terms)
            dnl_prepack_side(s, c, index, side);
    }
    return packer->to;
}

/* ---- Kernels --------------------------------------------------------------------------------- */

/* Builds the sides, and describes the product as one call over all of c's m, n and k. */
DNL_COLD static void dnl_describe_product(dnl_setup *s, dnl_contraction *c, const dnl_problem *p,
                                          const dnl_output *out, dnl_program *program,
                                          dnl_kernel_desc *desc)
{
    const dnl_plan *plan = &c->plan;
    dnl_view a = dnl_build_side(s, c, p, DNL_SLOT_A), b = dnl_build_side(s, c, p, DNL_SLOT_B);
    dnl_describe_kernel(desc, plan->method, &c->m, &c->n, program);
    dnl_use_output(s, desc, &plan->tile, *out, program);
    dnl_use_tile(desc, &plan->tile);

    dnl_layout a_layout = {a.line, a.k, plan->a != DNL_READ_IN_PLACE};
    dnl_layout b_layout = {b.k, b.line,
                           plan->b != DNL_READ_IN_PLACE && plan->method != DNL_METHOD_DOT};
    desc->layout[DNL_SLOT_A] = a_layout;
    desc->layout[DNL_SLOT_B] = b_layout;
    desc->b_panel = b.leap * plan->tile.nr;
    desc->k = dnl_kernel_k(plan, p->k);
    desc->turned = plan->turned;
    desc->interleaves_b = plan->b == DNL_READ_IN_PLACE && plan->method == DNL_METHOD_BROADCAST &&
                          desc->format.group > 1;
    desc->row_counts = p->any_m              ? DNL_ROWS_ANY
                       : plan->chunk == p->m ? DNL_ROWS_EXACT
                                             : DNL_ROWS_BLOCKS;
}

/* Builds only the kernels that some run will call. `desc` has all that they share. */
DNL_COLD static void dnl_build_product_kernels(dnl_setup *s, dnl_contraction *c,
                                               dnl_kernel_desc *desc)
{
    const dnl_plan *plan = &c->plan;
    const dnl_program *epilogue = desc->program;
    int seed = desc->seed;
    dnl_step steps[2];
    dnl_program keep = dnl_program_in(steps, DNL_COUNT(steps));
    dnl_lane_store(&keep, dnl_place_of(DNL_SLOT_PARTIAL, DNL_S32), dnl_lane_input(&keep));

    int64_t k = c->k.size, last_k = c->k.dynamic ? 0 : k % plan->kc;
    bool ends_short = last_k > 0 || k == 0;
    for (int variant = 0; variant < 8; variant++) {
        bool last_cols = variant & 4, is_short = variant & 2, finishes = variant & 1;
        bool unfinished =
            is_short ? ends_short && (c->k_batch.rank > 0 || plan->splits > 1) : desc->resumes;
        desc->cols = last_cols ? c->n.size % plan->nc : plan->nc;
        desc->k = dnl_kernel_k(plan, c->k.dynamic ? 1 : is_short ? last_k : plan->kc);
        desc->program = finishes ? epilogue : &keep;
        desc->seed = finishes ? seed : 0;
        if (desc->cols > 0 && (finishes ? plan->splits == 1 && is_short == ends_short : unfinished))
            s->backend->build(s->backend, desc, &c->kernels[last_cols][is_short][finishes]);
    }
    desc->program = epilogue;
    desc->seed = seed;
    desc->b_source_row = 0;
    if (plan->rows_without_packing[1] > 0) {
        dnl_layout in_place = {c->b.source.k, c->b.source.line, false};
        desc->layout[DNL_SLOT_B] = in_place;
        desc->b_panel = in_place.col * desc->nr;
        desc->cols = plan->nc;
        desc->k = k;
        dnl_build_full_and_last(s, desc, c->n.size, c->in_place);
    }
    if (plan->splits > 1) {
        desc->cols = c->n.size;
        desc->k = 0;
        desc->batch = DNL_BATCH_SINGLE;
        desc->prefetch_rate = 0;
        s->backend->build(s->backend, desc, &c->finish);
    }
}

/* Lays out the partial sums after the staging buffers, and returns the scratch that the stage
 * needs. */
DNL_COLD static int64_t dnl_lay_out_partials(const dnl_setup *s, dnl_contraction *c, int64_t steps)
{
    const dnl_plan *plan = &c->plan;
    c->split_blocks = dnl_div_up(steps, plan->splits);
    c->partial_row = 4 * dnl_round_up(plan->splits > 1 ? c->n.size : plan->nc, s->backend->lanes);
    if (plan->splits > 1) {
        c->split_bytes = dnl_round_up(c->m.size * c->partial_row, DNL_CACHE_LINE);
    } else if (steps > 1) {
        c->partial_offset = dnl_max(c->worker_bytes, DNL_CACHE_LINE);
        c->worker_bytes =
            c->partial_offset + dnl_round_up(plan->mc * c->partial_row, DNL_CACHE_LINE);
    }
    return plan->workers * c->worker_bytes + plan->splits * c->split_bytes;
}

static void dnl_report_plan(dnl_info *info, const dnl_plan *plan, int64_t tasks)
{
    info->algorithm = plan->method == DNL_METHOD_BROADCAST ? "broadcast"
                      : plan->method == DNL_METHOD_DOT     ? "dot"
                                                           : "tiles";
    info->mr = plan->tile.mr;
    info->nr = plan->tile.nr;
    info->mc = plan->mc;
    info->nc = plan->nc;
    info->kc = plan->kc;
    info->splits = plan->splits;
    info->tasks = tasks;
}

/* `desc` comes from dnl_describe_product. */
DNL_COLD static void dnl_add_driver(dnl_setup *s, dnl_contraction *c, const dnl_problem *p,
                                    dnl_kernel_desc desc)
{
    const dnl_plan *plan = &c->plan;
    int64_t steps = dnl_max(dnl_div_up(p->k, plan->kc), 1) * p->k_batch;
    int64_t scratch = dnl_lay_out_partials(s, c, steps);
    dnl_layout partial = {c->partial_row, 4, true};
    desc.layout[DNL_SLOT_PARTIAL] = partial;
    desc.partial_step = c->split_bytes;
    desc.resumes = steps > 1 || plan->splits > 1;

    desc.batch = p->any_k ? DNL_BATCH_STRIDED : DNL_BATCH_SINGLE; /* a term for each group of k */
    desc.prefetch_rate = plan->prefetch_rate;

    desc.b_source_row = plan->kernel_packs_b ? c->b.source.k : 0;
    dnl_build_product_kernels(s, c, &desc);

    dnl_contraction_job job = {c, NULL, p->m, p->k, 0, 0, 0, 0, 0, 0};
    dnl_count_tasks(&job);
    if (c->route.dst == DNL_SLOT_DST)
        dnl_report_plan(&s->op->info, plan, job.tasks);

    bool one_call_a_point = job.tasks == p->batch && c->batch.rank <= 1 && plan->chunk == p->m &&
                            !desc.resumes && !p->any_k && !c->has_terms &&
                            plan->prefetch_rate == 0 && plan->workers == 1 &&
                            plan->rows_without_packing[1] == 0;
    if (!one_call_a_point || scratch > DNL_SMALL_SCRATCH_BYTES ||
        c->route.constant != DNL_NO_SLOT) {
        dnl_add_stage(s, dnl_run_contraction, c, c->route.constant, scratch);
        return;
    }
    c->whole.run = dnl_run_small_contraction;
    c->whole.state = c;
    bool bare = scratch == 0 && p->batch == 1;
    dnl_add_single_call(s, bare ? &c->kernels[0][p->k == 0][1] : &c->whole, c->route, &c->m);
}

DNL_COLD static void dnl_build_contraction(dnl_setup *s, dnl_contraction *c, const dnl_problem *p,
                                           const dnl_output *out)
{
    dnl_program program;
    dnl_kernel_desc desc;
    dnl_describe_product(s, c, p, out, &program, &desc);
    dnl_add_driver(s, c, p, desc);
}

/* The cycles that a contraction would take. */
DNL_COLD static double dnl_price_contraction(dnl_setup *s, dnl_space space, dnl_route route,
                                             const dnl_output *out)
{
    dnl_contraction *c = (dnl_contraction *)dnl_arena_take(&s->temporary, sizeof *c);
    dnl_problem p;
    if (!c || !dnl_simplify(&space))
        return 0;
    c->route = route;
    p.epilogue_steps = 0;
    dnl_orient(s, &space, out, c, &p);
    const double call = 70, trip = 2; /* through the sums, for each point of k_batch */
    double sums = (double)(p.m * dnl_div_up(p.n, s->backend->lanes));
    return (c->plan.cycles + call * (double)p.k_batch + trip * sums * (double)(p.k_batch - 1)) *
           (double)p.batch;
}

/* Plans a contraction, or returns null if there is nothing to do. dnl_build_contraction adds it. */
DNL_COLD static dnl_contraction *dnl_plan_contraction(dnl_setup *s, dnl_space *space,
                                                      dnl_route route, const dnl_output *out,
                                                      dnl_problem *p)
{
    dnl_contraction *c = dnl_simplify(space) ? (dnl_contraction *)dnl_keep(s, sizeof *c) : NULL;
    if (!c)
        return NULL;
    c->route = route;
    p->epilogue_steps = dnl_output_program(s, out).count;
    dnl_orient(s, space, out, c, p);
    int available = route.constant == DNL_NO_SLOT ? s->workers : 1;
    dnl_choose_blocks(s->backend->cpu, p,
                      dnl_workers_for(c->plan.cycles * (double)p->batch, available), &c->plan);
    return c;
}

#endif
