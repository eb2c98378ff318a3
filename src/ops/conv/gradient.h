/* The gradient of the weights: for each tap, a product that sums over pixels,
 *
 *     sums[tap][input][output] += patch[pixel + tap][input] * diff_dst[pixel][output]
 *
 * with the rows of a box as its terms. The boxes are shared among a few splits, whose number
 * follows the shape alone, and each has sums of its own. Later stages add them up, and move them
 * to diff_weights.
 *
 * A bf16 multiply takes two neighbours along the sum. Those are one pixel of two planes, so that
 * any tap is still just an offset, and a plane without a partner has zeros in both factors. */
#ifndef DNL_OPS_CONV_GRADIENT_H
#define DNL_OPS_CONV_GRADIENT_H

#include "direct_plan.h"

/* The first member of each method's plan. The problem is the forward one. Its dst is diff_dst, and
 * its weights are not used. */
typedef struct dnl_gradient dnl_gradient;
struct dnl_gradient {
    dnl_convolver base;
    dnl_terms terms;
    /* The block's slot for dst has the box of diff_dst. `first` and `last` are of the split. */
    void (*add_box)(const dnl_gradient *self, dnl_conv_block *block, char *sums, bool first,
                    bool last);
    int sums_slot;
    int64_t splits;
    int64_t blocks_a_task; /* of output channels, which then share each patch */
    double cycles_a_split; /* beyond those of its boxes */
    /* The sums are [split][group][k, and one more for the bias][output], or with the groups last if
     * it is depthwise. */
    int64_t split_bytes, group_bytes, step_bytes;
    bool diff_in_place; /* or else a box of it starts a worker's scratch */
    int64_t diff_pixel, diff_row, diff_plane;
    dnl_mover diff_movers[2];             /* [the second of a pair] */
    dnl_kernel weights[2][2], bias[2][2]; /* [the last columns of the image][the last channels] */
};

/* ---- Running --------------------------------------------------------------------------------- */

/* Points the block at its box of diff_dst. */
static void dnl_stage_diff(const dnl_gradient *g, const dnl_frame *frame, bool first,
                           dnl_conv_block *block)
{
    const dnl_conv_problem *p = &g->base.problem;
    const dnl_conv_patch *patch = &g->base.patch;
    const dnl_box *box = &block->box;
    char *corner =
        frame->call.slot[p->route.dst] + dnl_box_offset(p, box, block->output, DNL_SLOT_DST);
    block->slot[DNL_SLOT_DST] = g->diff_in_place ? corner : block->scratch;
    if (g->base.whole_boxes && (first || box->rows < patch->rows || box->width < patch->width))
        memset(block->scratch, 0, (size_t)(patch->planes * g->diff_plane));
    dnl_call call;
    for (int64_t plane = 0; plane < box->planes && !g->diff_in_place; plane++) {
        for (int64_t row = 0; row < box->rows; row++) {
            call.slot[DNL_SLOT_A] = corner + plane * dnl_plane_dim(p)->stride[DNL_SLOT_DST] +
                                    row * p->pixel[DNL_Y].stride[DNL_SLOT_DST];
            call.slot[DNL_SLOT_DST] = block->scratch + plane * g->diff_plane + row * g->diff_row;
            dnl_move_row(&g->diff_movers[patch->paired && plane], &call, box->width,
                         box->groups * block->outputs);
        }
    }
}

/* Adds one plane, or one pair, to the sums of the terms from `term` on. The last term is the bias.
 * With a dynamic width there is one row, and each of its pixels is a term of the kernel's. */
static void dnl_add_plane(const dnl_gradient *g, const dnl_conv_block *block, int64_t plane,
                          int64_t term, char *sums, bool first)
{
    static const uint32_t ones[] = {0x3F800000, 0x3F803F80}; /* one f32, and two bf16 */
    const dnl_convolver *c = &g->base;
    const dnl_box *box = &block->box;
    bool dynamic = c->problem.dynamic_width, last_cols = box->width < c->patch.width && !dynamic;
    dnl_call call;
    call.count = dynamic ? box->width : box->rows;
    call.b_step = dynamic ? g->diff_pixel : g->diff_row;
    call.partials = !first;
    for (; term <= g->terms.count; term++) {
        bool is_bias = term == g->terms.count;
        const char *pixels = block->patch + plane * c->patch.plane +
                             (is_bias ? 0 : dnl_patch_offset(&g->terms, term * g->terms.k));
        call.rows = is_bias ? 1 : g->terms.k;
        call.a_step = is_bias ? 0 : c->patch.output[dynamic ? DNL_X : DNL_Y];
        for (int64_t group = 0; group < box->groups; group++) {
            call.slot[DNL_SLOT_A] = is_bias ? (char *)&ones[c->patch.paired]
                                            : (char *)pixels + 4 * group * c->problem.inputs;
            call.slot[DNL_SLOT_B] =
                block->scratch + plane * g->diff_plane + 4 * group * c->problem.outputs;
            call.slot[DNL_SLOT_PARTIAL] =
                sums + group * g->group_bytes + term * g->terms.k * g->step_bytes;
            dnl_call_kernel(
                &(is_bias ? g->bias : g->weights)[last_cols][block->outputs < c->outputs], &call);
        }
    }
}

static void dnl_add_box_directly(const dnl_gradient *g, dnl_conv_block *block, char *sums,
                                 bool first, bool last)
{
    (void)last;
    dnl_add_plane(g, block, 0, 0, sums, first);
}

static inline int64_t dnl_tasks_a_split(const dnl_gradient *g)
{
    const dnl_convolver *c = &g->base;
    return dnl_div_up(c->problem.outputs, g->blocks_a_task * c->outputs) *
           dnl_div_up(c->problem.groups, c->patch.groups);
}

static void dnl_gradient_task(void *context, int64_t task, int worker)
{
    const dnl_conv_job *job = (const dnl_conv_job *)context;
    const dnl_convolver *c = job->c;
    const dnl_gradient *g = (const dnl_gradient *)c;
    int64_t all = c->problem.outputs, wide = g->blocks_a_task * c->outputs;
    int64_t first_output = dnl_next_digit(&task, dnl_div_up(all, wide)) * wide;
    int64_t groups = dnl_next_digit(&task, job->group_blocks), split = task;
    int64_t boxes = job->tasks / job->output_blocks / job->group_blocks;
    int64_t first = boxes * split / g->splits, end = boxes * (split + 1) / g->splits;

    char *scratch = job->scratch + worker * dnl_conv_worker_bytes(c),
         *patch = scratch + DNL_CACHE_LINE;
    char *sums = job->prepared + split * g->split_bytes + groups * c->patch.groups * g->group_bytes;
    dnl_conv_block block;
    block.patch = patch;
    block.scratch = patch + dnl_round_up(c->patch.bytes, DNL_CACHE_LINE);
    for (int64_t box = first; box < end; box++) {
        int64_t number = box * job->group_blocks + groups;
        block.box = dnl_locate_box(job, number);
        dnl_box staged = dnl_staged_part(c, block.box);
        block.new_patch = dnl_fill_patch(&job->patches, &staged, number,
                                         (dnl_held_patch *)(void *)scratch, patch);
        for (block.output = first_output; block.output < dnl_min(first_output + wide, all);
             block.output += c->outputs) {
            block.outputs = dnl_min(c->outputs, all - block.output);
            dnl_stage_diff(g, job->frame, box == first, &block);
            g->add_box(g, &block, sums + 4 * block.output, box == first, box + 1 == end);
            block.new_patch = false;
        }
    }
}

static void dnl_run_gradient(const void *plan, const dnl_frame *frame)
{
    const dnl_gradient *g = (const dnl_gradient *)plan;
    const dnl_convolver *c = &g->base;
    dnl_conv_job job;
    dnl_start_conv_job(&job, c, frame);
    job.prepared = frame->call.slot[g->sums_slot];
    if (job.tasks < g->splits * job.output_blocks * job.group_blocks) /* some split has no box */
        memset(job.prepared, 0, (size_t)(g->splits * g->split_bytes));

    dnl_spread_boxes(&job, c->workers, g->splits * dnl_tasks_a_split(g), dnl_gradient_task);
}

/* ---- Planning -------------------------------------------------------------------------------- */

enum { DNL_GRADIENT_WIDTH = 128 }; /* of a box */

/* Lays out the sums, with rows of `channels` for `groups` groups, and a box of diff_dst. */
DNL_COLD static void dnl_lay_out_gradient(const dnl_setup *s, dnl_gradient *g, int64_t channels,
                                          int64_t groups)
{
    dnl_convolver *c = &g->base;
    const dnl_conv_patch *patch = &c->patch;
    int64_t row = 4 * dnl_round_up(channels, s->backend->lanes);
    g->step_bytes = row % 1024 ? row : dnl_odd_lines(row);
    g->group_bytes = (g->terms.k * g->terms.count + 1) * g->step_bytes;
    g->split_bytes = groups * g->group_bytes;
    g->cycles_a_split = (double)g->split_bytes / 16;
    g->diff_pixel = 4 * dnl_round_up(patch->groups * c->outputs, s->backend->lanes);
    g->diff_row = patch->width * g->diff_pixel;
    g->diff_plane = patch->paired ? 0 : patch->rows * g->diff_row;
    c->scratch_bytes =
        (patch->planes - 1) * g->diff_plane + patch->rows * g->diff_row + DNL_CACHE_LINE;
}

DNL_COLD static void dnl_plan_direct_gradient(const dnl_setup *s, const dnl_conv_problem *p,
                                              dnl_gradient *g)
{
    dnl_convolver *c = &g->base;
    dnl_conv_patch *patch = &c->patch;
    DNL_CLEAR(*g);
    c->problem = *p;
    c->name = "direct";
    g->add_box = dnl_add_box_directly;
    dnl_product product = dnl_product_of(DNL_METHOD_BROADCAST, p->src_type, p->dst_type,
                                         DNL_GRADIENT_WIDTH, p->outputs, 2);
    s->backend->tile(s->backend, &product, &c->tile);
    patch->paired = c->tile.format.group == 2 && dnl_plane_dim(p)->size > 1;
    patch->planes = 1 + patch->paired;
    patch->type = patch->paired ? c->tile.format.a : DNL_F32;
    patch->groups = dnl_groups_in_box(p, s->backend->lanes);
    patch->channels = patch->groups * p->inputs;
    /* A box of diff_dst is read for every tap, so it is kept small. */
    dnl_size_patch(s->backend->cpu, p, DNL_GRADIENT_WIDTH, 1, patch);
    patch->rows = dnl_even_block(p->axis[DNL_Y].out,
                                 dnl_min(patch->rows, 2 * DNL_GRADIENT_WIDTH / patch->width), 1);
    dnl_lay_out_patch(patch, p, 1);
    g->terms = dnl_order_terms(patch, p, p->inputs);

    product = dnl_product_of(DNL_METHOD_BROADCAST, patch->type, patch->type, dnl_max(g->terms.k, 1),
                             p->outputs, patch->planes * patch->rows * patch->width);
    s->backend->tile(s->backend, &product, &c->tile);
    c->outputs = patch->groups > 1 ? p->outputs : dnl_min(p->outputs, c->tile.nr);
    double multiplies = (double)(patch->groups * dnl_max(g->terms.count, 1)) * c->tile.cycles;
    int64_t block_bytes = 4 * (g->terms.k * g->terms.count + 1) * c->outputs;
    g->blocks_a_task = dnl_even_block(dnl_div_up(p->outputs, c->outputs),
                                      s->backend->cpu->l2_bytes / 2 / block_bytes, 1);
    c->cycles =
        dnl_box_count(patch, p) * (multiplies / (double)patch->planes +
                                   (double)dnl_div_up(p->outputs, g->blocks_a_task * c->outputs) *
                                       dnl_patch_cycles(s->backend, patch, p));
    dnl_lay_out_gradient(s, g, p->outputs, p->groups);
}

/* ---- Building -------------------------------------------------------------------------------- */

/* A kernel that adds products over pixels to `c->outputs` columns of sums, in the partial slot. */
static void dnl_describe_pixel_sum(const dnl_convolver *c, const dnl_program *program,
                                   dnl_kernel_desc *desc)
{
    dnl_dim inputs = dnl_copy_dim(1, 0, 0), outputs = dnl_copy_dim(c->outputs, 0, 0);
    dnl_describe_kernel(desc, DNL_METHOD_BROADCAST, &inputs, &outputs, program);
    dnl_use_tile(desc, &c->tile);
    desc->b_panel = 4 * (int64_t)c->tile.nr;
    desc->row_counts = DNL_ROWS_EXACT;
    desc->batch = DNL_BATCH_STRIDED;
    desc->resumes = true;
}

DNL_COLD static void dnl_build_direct_gradient(dnl_setup *s, dnl_gradient *g)
{
    const dnl_convolver *c = &g->base;
    const dnl_conv_problem *p = &c->problem;
    dnl_program program = dnl_raw_store_program(s, DNL_SLOT_PARTIAL);
    dnl_layout pixels = {g->terms.k_stride, c->patch.output[DNL_X], false}, ones = {0, 0, false};
    dnl_layout diff = {g->diff_pixel, 4, true}, sums = {g->step_bytes, 4, true};
    dnl_kernel_desc desc;
    dnl_describe_pixel_sum(c, &program, &desc);
    desc.layout[DNL_SLOT_B] = diff;
    desc.layout[DNL_SLOT_PARTIAL] = sums;
    for (int last = 0; last < 2; last++) {
        int64_t width = last ? p->axis[DNL_X].out % c->patch.width : c->patch.width;
        desc.k = (p->dynamic_width ? !last : width) * desc.format.group;
        for (int is_bias = 0; is_bias < 2 && desc.k > 0; is_bias++) {
            desc.rows = is_bias ? 1 : g->terms.k;
            desc.layout[DNL_SLOT_A] = is_bias ? ones : pixels;
            dnl_build_full_and_last(s, &desc, p->outputs, (is_bias ? g->bias : g->weights)[last]);
        }
    }
}

static void dnl_build_diff_movers(dnl_setup *s, dnl_gradient *g)
{
    const dnl_convolver *c = &g->base;
    const dnl_conv_problem *p = &c->problem;
    dnl_row_dim pixels = {
        dnl_copy_dim(c->patch.width, p->pixel[DNL_X].stride[DNL_SLOT_DST], g->diff_pixel),
        dnl_block_widths(p->axis[DNL_X].out, c->patch.width, p->dynamic_width)};
    int64_t block = c->patch.groups * c->outputs;
    dnl_row_dim channels = {
        dnl_copy_dim(block, p->channel.stride[DNL_SLOT_DST], 4),
        dnl_block_widths(c->patch.groups > 1 ? p->groups * p->outputs : p->outputs, block, false)};
    dnl_build_patch_movers(s, &c->patch, p->dst_type, &pixels, &channels, g->diff_movers);
}

static void dnl_add_other_splits(dnl_program *p, dnl_value sum, const void *gradient)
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
    const double shortest_split = 30000, work_to_overhead = 24;
    const dnl_convolver *c = &g->base;
    double least = dnl_larger(shortest_split, work_to_overhead * g->cycles_a_split);
    int64_t groups = dnl_div_up(c->problem.groups, c->patch.groups);
    int64_t blocks = dnl_div_up(c->problem.outputs, c->outputs);
    double boxes = dnl_box_count(&c->patch, &c->problem) / (double)(c->patch.planes * groups);
    g->splits = 1;
    while (blocks * groups * g->splits < TASKS && (double)g->splits < boxes &&
           c->cycles >= 2 * (double)g->splits * least)
        g->splits *= 2;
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
    g->sums_slot = dnl_add_intermediate(s, g->splits * g->split_bytes, false);
    if (!g->diff_in_place)
        dnl_build_diff_movers(s, g);
    dnl_build_patch(s, &c->patch, &c->problem, c->whole_boxes);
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
    info->nc = c->patch.groups * c->outputs;
    info->kc = c->patch.planes * c->patch.rows * c->patch.width;
    info->splits = (int)g->splits;
    info->tasks = g->splits * dnl_tasks_a_split(g);
}

#endif
