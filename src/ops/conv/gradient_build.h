/* Builds the kernels and the stages of a weights' gradient that has been planned. */
#ifndef DNL_OPS_CONV_GRADIENT_BUILD_H
#define DNL_OPS_CONV_GRADIENT_BUILD_H

#include "gradient_plan.h"

/* A kernel that adds products over pixels to the sums in the partial slot. */
DNL_COLD static void dnl_describe_pixel_sum(const dnl_tile *tile, int64_t rows, int64_t cols,
                                            const dnl_program *program, dnl_kernel_desc *desc)
{
    dnl_dim down = dnl_copy_dim(rows, 0, 0), across = dnl_copy_dim(cols, 0, 0);
    dnl_describe_kernel(desc, DNL_METHOD_BROADCAST, &down, &across, program);
    dnl_use_tile(desc, tile);
    desc->b_panel = 4 * (int64_t)tile->nr;
    desc->row_counts = DNL_ROWS_EXACT;
    desc->resumes = desc->output_is_near = true;
}

DNL_COLD static const dnl_pair *dnl_list_box_lines(dnl_setup *s, const dnl_gradient *g,
                                                   bool for_bias)
{
    const dnl_conv_patch *patch = &g->base.patch;
    bool dynamic = g->base.problem.dynamic_width;
    int64_t rows = dynamic ? patch->width : dnl_min(patch->rows, g->base.problem.axis[DNL_Y].out);
    dnl_pair *pairs = (dnl_pair *)dnl_keep(s, (size_t)(patch->planes * rows) * sizeof *pairs);
    for (int64_t i = 0; pairs && i < patch->planes * rows; i++) {
        int64_t src = i / rows * patch->plane + i % rows * patch->output[dynamic ? DNL_X : DNL_Y];
        int64_t diff =
            i / rows * g->diff_plane + i % rows * (dynamic ? g->diff_pixel : g->diff_row);
        src = for_bias ? 0 : src;
        pairs[i].a = (const void *)(uintptr_t)(g->swapped ? diff : src);
        pairs[i].b = (const void *)(uintptr_t)(g->swapped ? src : diff);
    }
    return pairs;
}

/* The kernels for the weights, or for the bias, whose src is all ones. */
DNL_COLD static void dnl_build_direct_gradient(dnl_setup *s, dnl_gradient *g, bool for_bias)
{
    const dnl_convolver *c = &g->base;
    const dnl_conv_problem *p = &c->problem;
    int64_t steps = for_bias ? 1 : g->terms.k, step = for_bias ? 0 : g->terms.k_stride,
            pixel = for_bias ? 0 : c->patch.output[DNL_X];
    dnl_tile tile = for_bias ? dnl_gradient_tile(s->backend, g, 1, c->outputs) : c->tile;
    const dnl_layout layouts[2][3] = {
        {{step, pixel, false}, {g->diff_pixel, 4, !g->diff_in_place}, {g->step_bytes, 4, true}},
        {{g->diff_channel, g->diff_pixel, false},
         {pixel, 4, !g->src_in_place && !for_bias},
         {g->output_bytes, 4, true}}};
    dnl_program program = dnl_raw_store_program(s, DNL_SLOT_PARTIAL);
    dnl_kernel_desc desc;
    dnl_describe_pixel_sum(&tile, g->swapped ? c->outputs : steps, g->swapped ? steps : c->outputs,
                           &program, &desc);
    memcpy(desc.layout, layouts[g->swapped], sizeof layouts[0]);
    desc.batch = DNL_BATCH_LIST;
    if (c->far_images && !for_bias)
        desc.prefetch_rate =
            1.2 * dnl_bytes_a_pixel(p) / (double)p->outputs / (double)(steps * g->terms.count);
    g->lines[for_bias] = dnl_list_box_lines(s, g, for_bias);
    for (int last = 0; last < 2 && steps > 0; last++) {
        int64_t width = last ? p->axis[DNL_X].out % c->patch.width : c->patch.width;
        desc.k = (p->dynamic_width ? !last : width) * desc.format.group;
        if (desc.k > 0)
            dnl_build_full_and_last(s, &desc, g->swapped ? steps : p->outputs,
                                    g->kernels[for_bias][last]);
    }
}

DNL_COLD static void dnl_build_diff_movers(dnl_setup *s, dnl_gradient *g)
{
    const dnl_convolver *c = &g->base;
    const dnl_conv_problem *p = &c->problem;
    dnl_row_dim pixels, channels;
    dnl_diff_row_dims(g, &pixels.dim, &channels.dim);
    pixels.widths = dnl_block_widths(p->axis[DNL_X].out, c->patch.width, p->dynamic_width);
    channels.widths = dnl_block_widths(
        dnl_min(c->patch.groups, p->groups) > 1 ? p->groups * c->outputs : p->outputs,
        channels.dim.size, false);
    dnl_build_patch_movers(s, &c->patch, p->dst_type, &pixels, &channels, g->diff_movers);
}

DNL_COLD static void dnl_add_other_splits(dnl_program *p, dnl_value sum, const void *gradient)
{
    const dnl_gradient *g = (const dnl_gradient *)gradient;
    for (int64_t split = 1; split < g->splits; split++) {
        dnl_place place = {DNL_SLOT_A, DNL_F32, split * g->split_bytes};
        sum = dnl_lane_add(p, sum, dnl_lane_load(p, place));
    }
    dnl_lane_store(p, dnl_place_of(DNL_SLOT_DST, DNL_F32), sum);
}

/* Chooses the splits from the shape, and then makes the tasks narrow enough to go round. */
DNL_COLD static void dnl_share_gradient(dnl_gradient *g)
{
    enum { TASKS = 16 };
    const double shortest_split = 30000;
    const dnl_convolver *c = &g->base;

    int64_t groups = dnl_div_up(c->problem.groups, c->patch.groups) * dnl_input_blocks(g);
    int64_t blocks = dnl_div_up(c->problem.outputs, c->outputs);
    double boxes = dnl_box_count(&c->patch, &g->source) /
                   (double)(c->patch.planes * dnl_div_up(g->source.groups, c->patch.groups));
    for (g->splits = 1; blocks * groups * g->splits < TASKS && (double)g->splits < boxes;
         g->splits *= 2) {
        double work_to_overhead =
            blocks * groups * g->splits > 1 ? 24 : 6; /* a second task is worth most */
        if (c->cycles < 2 * (double)g->splits *
                            dnl_larger(shortest_split, work_to_overhead * g->cycles_a_split))
            break;
    }
    while (g->blocks_a_task > 1 && g->splits * dnl_tasks_a_split(g) % c->workers != 0 &&
           g->splits * dnl_tasks_a_split(g) < (int64_t)2 * DNL_TASKS_A_WORKER * c->workers)
        g->blocks_a_task = dnl_even_block(blocks, g->blocks_a_task - 1, 1);
}

/* Adds the stages of a method that has built its own kernels. They leave the total of the sums in
 * the first split. */
DNL_COLD static void dnl_add_gradient_stages(dnl_setup *s, dnl_gradient *g)
{
    dnl_convolver *c = &g->base;
    dnl_share_gradient(g);
    g->tasks_a_split = dnl_tasks_a_split(g);
    g->offsets = dnl_list_terms(s, &g->terms, false, 0);
    g->sums_slot = dnl_add_intermediate(s, g->splits * g->split_bytes, false);
    if (!g->diff_in_place)
        dnl_build_diff_movers(s, g);
    if (!g->src_in_place)
        dnl_build_patch(s, &c->patch, &g->source, c->whole_boxes);
    dnl_add_stage(s, dnl_run_gradient, g, DNL_NO_SLOT, c->workers * dnl_conv_worker_bytes(c));

    dnl_space all;
    all.rank = 1;
    all.dim[0] = dnl_copy_dim(g->splits > 1 ? g->split_bytes / 4 : 0, 4, 4);
    dnl_route in_place = {g->sums_slot, g->sums_slot, g->sums_slot, DNL_SLOT_FREE, DNL_NO_SLOT};
    dnl_map_program adding = {DNL_F32, dnl_add_other_splits, g};
    dnl_add_mapper(s, &all, in_place, adding);
}

DNL_COLD static void dnl_report_gradient(dnl_info *info, const dnl_gradient *g)
{
    const dnl_convolver *c = &g->base;
    info->algorithm = c->name;
    info->mr = c->tile.mr;
    info->nr = c->tile.nr;
    info->mc = g->terms.k;
    info->nc = dnl_min(c->patch.groups, c->problem.groups) * c->outputs;
    info->kc = c->patch.planes * c->patch.rows * c->patch.width;
    info->splits = (int)g->splits;
    info->tasks = g->splits * dnl_tasks_a_split(g);
}

#endif
