/* What the methods share when they are created: the size of a box, its costs, and the stages. */
#ifndef DNL_OPS_CONV_FORWARD_PLAN_H
#define DNL_OPS_CONV_FORWARD_PLAN_H

#include "forward.h"
#include "patch_plan.h"

/* ---- Planning -------------------------------------------------------------------------------- */

static const double dnl_cycles_a_box = 150; /* to find it and its operands */

/* The boxes of a patch's size that would cover dst, if each had one plane. */
static double dnl_box_count(const dnl_conv_patch *patch, const dnl_conv_problem *p)
{
    return (double)p->batch.size * (double)p->axis[DNL_Z].out * (double)p->axis[DNL_Y].out /
           (double)patch->rows * (double)p->axis[DNL_X].out / (double)patch->width *
           (double)p->groups / (double)patch->groups;
}

/* The rows that a box can have in so many bytes. The patch is laid out for one. */
static int64_t dnl_rows_within(const dnl_conv_patch *patch, const dnl_axis *y, int64_t bytes)
{
    enum { MOST_ROWS = 32 };
    int64_t more = dnl_max(bytes - patch->bytes, 0) / dnl_max(patch->output[DNL_Y], 1);
    return dnl_even_block(y->out, dnl_min(MOST_ROWS, 1 + more), 1);
}

/* Chooses the folds, and a box whose patch stays in L2 beside the weights. The patch has its type,
 * layout, groups and channels. Neither the folds nor the width depend on the workers. */
DNL_COLD static void dnl_size_patch(const dnl_cpu *cpu, const dnl_conv_problem *p, int64_t widest,
                                    int64_t unit, dnl_conv_patch *patch)
{
    enum { USUAL_ROWS = 8 };
    const dnl_axis *y = &p->axis[DNL_Y], *x = &p->axis[DNL_X];
    int64_t budget = cpu->l2_bytes / 4;
    for (patch->rows = 1;; widest /= 2) {
        patch->width = dnl_even_block(x->out, widest, unit);
        patch->folded[DNL_Z] = true;
        patch->folded[DNL_Y] = dnl_is_smaller_folded(y, dnl_min(y->out, USUAL_ROWS));
        patch->folded[DNL_X] =
            dnl_is_smaller_folded(x, patch->width) || (patch->planar && x->stride > 1);
        dnl_lay_out_patch(patch, p, 1);
        if (patch->bytes <= budget / 2 || widest <= dnl_max(unit, 32))
            break;
    }
    int64_t rows = dnl_rows_within(patch, y, budget);
    /* With fewer rows than usual, folding may be smaller after all. */
    if (!patch->folded[DNL_Y] && y->dilation > 1 && dnl_is_smaller_folded(y, rows)) {
        patch->folded[DNL_Y] = true;
        dnl_lay_out_patch(patch, p, 1);
        rows = dnl_rows_within(patch, y, budget);
    }
    patch->rows = rows;
    dnl_lay_out_patch(patch, p, 1);
}

/* The most planes that a box can have. */
static int64_t dnl_most_planes(const dnl_conv_problem *p)
{
    return dnl_plane_dim(p)->dynamic ? 1 : dnl_plane_dim(p)->size;
}

/* The rows in the last box, through all its planes, if it has fewer than the others. */
DNL_COLD static int64_t dnl_rows_in_last_box(const dnl_conv_patch *patch, const dnl_conv_problem *p)
{
    return patch->planes > 1 ? dnl_most_planes(p) % patch->planes * patch->rows
                             : p->axis[DNL_Y].out % patch->rows;
}

/* Cuts the rows so that the workers' shares are about equal. That changes no result. */
DNL_COLD static void dnl_share_rows(dnl_convolver *c)
{
    const dnl_conv_problem *p = &c->problem;
    dnl_conv_patch *patch = &c->patch;
    /* A box's fixed cost, in rows: its halo, and if it is one call, a pass over the weights. */
    const double halo = 0.15, pixels_a_pass = 4;
    double fixed = halo + (patch->seamless ? pixels_a_pass / (double)patch->width : 0);
    int64_t height = p->axis[DNL_Y].out, best = patch->rows;
    double others = dnl_box_count(patch, p) * (double)patch->rows / (double)height *
                    (double)dnl_div_up(p->outputs, c->outputs);
    double least = 0;
    if (others < (double)(patch->planes * c->workers))
        patch->planes = dnl_div_up((int64_t)(others + 0.99), c->workers);
    bool cuts = c->workers > 1 && patch->planes == 1 && others < 64 * c->workers;
    for (int64_t rows = patch->rows; rows > 0 && cuts; rows--) {
        int64_t each = dnl_div_up((int64_t)(others + 0.99) * dnl_div_up(height, rows), c->workers);
        double longest =
            (double)each * ((double)rows + fixed) * (each < DNL_TASKS_A_WORKER / 2 ? 1.1 : 1);
        if (least == 0 || longest < least) {
            least = longest;
            best = rows;
        }
    }
    patch->rows = best;
    dnl_lay_out_patch(patch, p, 1);
}

/* Decides whether to prefetch the images, and returns the bytes of that for one block of a box. */
DNL_COLD static double dnl_plan_ahead(const dnl_cpu *cpu, dnl_convolver *c)
{
    const dnl_conv_problem *p = &c->problem;
    const dnl_conv_patch *patch = &c->patch;
    double src = (double)(dnl_patch_extent(&p->axis[DNL_Y], patch->folded[DNL_Y], patch->rows) *
                          patch->width * p->axis[DNL_X].stride) *
                 (double)(patch->groups * p->inputs * dnl_type_size(p->src_type));
    double dst = (double)(patch->rows * patch->width * patch->groups * dnl_type_size(p->dst_type));
    double others = (double)c->prepared_bytes + (double)dnl_conv_worker_bytes(c);
    c->far_images =
        dnl_box_count(patch, p) * (src + dst * (double)p->outputs) / c->workers + others >
            (double)cpu->l2_bytes &&
        (!c->whole_boxes || others < 0.6 * (double)cpu->l2_bytes) && patch->planes == 1 &&
        !patch->seamless && p->inputs * dnl_conv_taps(p) >= DNL_SHORTEST_PREFETCHING_K / 3;
    return c->far_images ? 1.2 * (src + dst * (double)c->outputs) : 0;
}

static double dnl_row_prefetch_rate(const dnl_cpu *cpu, dnl_convolver *c)
{
    const dnl_conv_patch *patch = &c->patch;
    int64_t sums = patch->rows * patch->width * patch->groups * c->outputs;
    return dnl_plan_ahead(cpu, c) / (double)sums /
           (double)dnl_max(c->problem.inputs * dnl_conv_taps(&c->problem), 1);
}

/* Short rows would leave a finisher's lanes empty. So if they follow each other in dst, a method
 * does well to keep the sums of a whole box, provided that they stay in L1 or are kept anyway. */
DNL_COLD static void dnl_try_joining_rows(const dnl_backend *backend, dnl_convolver *c,
                                          int64_t sums_pixel, bool kept)
{
    const dnl_conv_problem *p = &c->problem;
    const dnl_conv_patch *patch = &c->patch;
    c->rows_run_on = patch->rows > 1 && patch->width == p->axis[DNL_X].out &&
                     patch->width < 2 * backend->lanes &&
                     dnl_continues(&p->pixel[DNL_Y], &p->pixel[DNL_X]) &&
                     (kept || patch->rows * patch->width * sums_pixel <= backend->cpu->l1_bytes);
}

/* The row that a finisher moves, from sums with the given strides. */
static void dnl_finished_row_dims(const dnl_convolver *c, int64_t sums_pixel, int64_t sums_channel,
                                  dnl_dim *pixels, dnl_dim *channels)
{
    *pixels = c->problem.pixel[DNL_X];
    *channels = c->problem.channel;
    pixels->size = c->patch.width;
    channels->size = c->patch.groups * c->outputs;
    pixels->stride[DNL_SLOT_A] = sums_pixel;
    channels->stride[DNL_SLOT_A] = sums_channel;
}

/* What finishing all of dst costs, beyond the epilogue's arithmetic. */
static double dnl_finishing_cycles(const dnl_setup *s, const dnl_convolver *c, int64_t sums_pixel,
                                   int64_t sums_channel)
{
    dnl_dim pixels, channels;
    dnl_finished_row_dims(c, sums_pixel, sums_channel, &pixels, &channels);

    pixels.size *= c->rows_run_on ? c->patch.rows : 1;
    return dnl_box_count(&c->patch, &c->problem) * (double)(c->rows_run_on ? 1 : c->patch.rows) *
           (double)c->problem.outputs / (double)c->outputs *
           dnl_row_cycles(s->backend, &pixels, &channels, 4, dnl_type_size(c->problem.dst_type));
}

/* ---- Building -------------------------------------------------------------------------------- */

/* Keeps a copy of a method's plan, which starts with its dnl_convolver. */
DNL_COLD static void *dnl_keep_plan(dnl_setup *s, const dnl_convolver *plan, size_t bytes)
{
    dnl_convolver *kept = (dnl_convolver *)dnl_keep(s, bytes);
    if (kept) {
        memcpy(kept, plan, bytes);
        kept->workers = dnl_workers_for(kept->cycles, s->workers);
    }
    return kept;
}

DNL_COLD static void dnl_finish_sum(dnl_program *p, dnl_value sum, const void *output)
{
    dnl_write_output(p, (const dnl_output *)output, sum);
}

DNL_COLD static void dnl_build_finisher(dnl_setup *s, dnl_convolver *c, const dnl_output *out,
                                        int64_t sums_pixel, int64_t sums_channel)
{
    const dnl_conv_problem *p = &c->problem;
    bool several_rows = c->whole_boxes;
    dnl_row_dim pixels, channels;
    dnl_finished_row_dims(c, sums_pixel, sums_channel, &pixels.dim, &channels.dim);
    pixels.dim.size *= c->rows_run_on ? c->patch.rows : 1;
    pixels.widths = dnl_block_widths(p->axis[DNL_X].out * (c->rows_run_on ? p->axis[DNL_Y].out : 1),
                                     pixels.dim.size, p->dynamic_width);
    int64_t block = channels.dim.size,
            total = c->patch.groups > 1 ? p->groups * p->outputs : p->outputs;
    if (several_rows)
        channels.dim.size = dnl_channels_a_move(block, channels.dim.stride[DNL_SLOT_DST],
                                                pixels.dim.stride[DNL_SLOT_DST]);
    /* A wide row goes to only as many planes at once as L1 can hold, if they share its sets. */
    if (pixels.dim.size > s->backend->lanes)
        channels.dim.size =
            dnl_min(channels.dim.size, dnl_rows_in_l1(channels.dim.stride[DNL_SLOT_DST]));
    c->finished_channels = channels.dim.size;
    c->sums_channel = sums_channel;
    channels.widths = dnl_block_widths(block, channels.dim.size, false);
    dnl_expect_width(&channels.widths, total % block % channels.dim.size);
    dnl_map_program program = {out->sum_type, dnl_finish_sum, out};
    dnl_build_mover(s, &c->finisher, &pixels, &channels, program, p->route.slots);
}

/* Adds the stages of a method that has built its own kernels. */
DNL_COLD static void dnl_add_convolver(dnl_setup *s, dnl_convolver *c)
{
    const dnl_conv_problem *p = &c->problem;
    int64_t scratch = c->workers * dnl_conv_worker_bytes(c);
    if (c->patch.zero_point) {
        c->patch.zero_type = s->operands[c->patch.zero_point].held.type;
        s->op->admit = dnl_admit_zero_point;
    }
    if (c->patch.bytes > 0)
        dnl_build_patch(s, &c->patch, p, c->whole_boxes);
    if (dnl_is_constant(s, p->route.b)) {
        c->prepared = dnl_keep_buffer(s, c->prepared_bytes);
        dnl_add_stage(s, dnl_prepare_constant_weights, c, p->route.b, 0);
    } else {
        scratch += c->prepared_bytes;
    }
    dnl_add_stage(s, dnl_run_convolver, c, DNL_NO_SLOT, scratch);

    dnl_conv_job job;
    job.c = c;
    dnl_size_conv(p, NULL, &job.sizes);
    dnl_count_conv_tasks(&job);
    dnl_info *info = &s->op->info;
    info->tasks += job.tasks;
    /* Of several phases it tells of the largest, but first of Winograd's, which round differently.
     */
    int rank = !!strstr(c->name, "winograd") - !!strstr(info->algorithm, "winograd");
    if (rank < 0 || (rank == 0 && p->inputs * dnl_conv_taps(p) < info->kc))
        return;
    info->algorithm = c->name;
    info->mr = c->tile.mr;
    info->nr = c->tile.nr;
    info->mc = c->patch.planes * c->patch.rows * c->patch.width;
    info->nc = c->patch.groups * c->outputs;
    info->kc = p->inputs * dnl_conv_taps(p);
    info->splits = 1;
}

#endif
