/* The gradient of the weights: for each tap, a product that sums over pixels,
 *
 *     sums[tap][input][output] += patch[pixel + tap][input] * diff_dst[pixel][output]
 *
 * with the rows of a box as its terms. The outputs go in the lanes, unless there are so few that it
 * is better to swap the factors. The boxes are shared among a few splits, whose number follows the
 * shape alone, and each has sums of its own. Later stages add them up, and move them to
 * diff_weights.
 *
 * A bf16 multiply takes two neighbours along the sum. Those are one pixel of two planes, so that
 * any tap is still just an offset, and a plane without a partner has zeros in both factors. */
#ifndef DNL_OPS_CONV_GRADIENT_H
#define DNL_OPS_CONV_GRADIENT_H

#include "forward.h"
#include "terms.h"

enum { DNL_GRADIENT_REGIONS = 48 }; /* a call may prefetch all the rows of a box */

/* One box, for one block of inputs and one of outputs. */
typedef struct dnl_gradient_block {
    dnl_box box;
    int64_t input, output, outputs; /* channels within each group */
    bool new_patch, first, last;    /* of the split */
    const char *patch, *diff;
    char *scratch, *sums;
    dnl_image_rows ahead[2]; /* of the next box's diff_dst and src */
} dnl_gradient_block;

/* The first member of each method's plan. The problem is the forward one. Its dst is diff_dst, and
 * its weights are not used. */
typedef struct dnl_gradient dnl_gradient;
struct dnl_gradient {
    dnl_convolver base;
    /* What the patch is filled from, starting at a block's first input. If it has only some inputs
     * of a single group, each passes for a group. */
    dnl_conv_problem source;
    dnl_terms terms;
    void (*add_box)(const dnl_gradient *self, const dnl_gradient_block *block);
    int sums_slot;
    int64_t splits, tasks_a_split;
    int64_t inputs;        /* in a block */
    int64_t blocks_a_task; /* of output channels, which then share each patch */
    double cycles_a_split; /* beyond those of its boxes */
    bool swapped, has_bias;
    /* Bytes in the sums. A step is along a term's k, and the bias's sums follow the weights'. */
    int64_t split_bytes, group_bytes, term_bytes, step_bytes, output_bytes, bias_offset;
    bool src_in_place;  /* the patch then only holds its strides */
    bool diff_in_place; /* or else a box of it starts a worker's scratch */
    int64_t diff_channel, diff_pixel, diff_row, diff_plane;
    dnl_mover diff_movers[2];    /* [the second of a pair] */
    const dnl_pair *offsets;     /* of the terms in the patch, as `a` */
    const dnl_pair *lines[2];    /* [for the bias]: the offsets of a box's rows */
    dnl_kernel kernels[2][2][2]; /* [for the bias][the image's last columns][the last outputs] */
};

/* ---- Running --------------------------------------------------------------------------------- */

static inline int64_t dnl_term_offset(const dnl_gradient *g, int64_t term)
{
    return (int64_t)(intptr_t)g->offsets[term].a;
}

/* Points the block at its box of diff_dst. */
static void dnl_stage_diff(const dnl_gradient *g, const char *diff, dnl_gradient_block *block)
{
    const dnl_conv_problem *p = &g->base.problem;
    const dnl_conv_patch *patch = &g->base.patch;
    const dnl_box *box = &block->box;
    const char *corner = diff + dnl_box_offset(p, box, block->output, DNL_SLOT_DST);
    block->diff = g->diff_in_place ? corner : block->scratch;
    if (g->base.whole_boxes &&
        (block->first || box->rows < patch->rows || box->width < patch->width))
        memset(block->scratch, 0, (size_t)(patch->planes * g->diff_plane));
    dnl_call call;
    for (int64_t plane = 0; plane < box->planes && !g->diff_in_place; plane++) {
        for (int64_t row = 0; row < box->rows; row++) {
            call.slot[DNL_SLOT_A] = (char *)corner +
                                    plane * dnl_plane_dim(p)->stride[DNL_SLOT_DST] +
                                    row * p->pixel[DNL_Y].stride[DNL_SLOT_DST];
            call.slot[DNL_SLOT_DST] = block->scratch + plane * g->diff_plane + row * g->diff_row;
            dnl_move_row(&g->diff_movers[patch->paired && plane], &call, box->width,
                         box->groups * block->outputs);
        }
    }
}

/* Points the block at its part of src, which is box `number`. */
static void dnl_stage_src(const dnl_gradient *g, const dnl_patch_job *job, int64_t number,
                          char *scratch, dnl_gradient_block *block)
{
    const dnl_conv_patch *patch = &g->base.patch;
    dnl_box box = dnl_staged_part(&g->base, block->box);
    char *to = scratch + DNL_CACHE_LINE;
    if (g->source.groups > g->base.problem.groups) {
        box.groups = dnl_min(g->inputs, g->source.groups - block->input);
        if (block->first && box.groups < g->inputs) /* nobody reads the sums of the rest */
            memset(to, 0, (size_t)patch->bytes);
    }
    block->patch = !g->src_in_place
                       ? to
                       : dnl_image_of_box(job, &box) + box.z * patch->output[DNL_Z] +
                             box.y * patch->output[DNL_Y] + box.x * patch->output[DNL_X];
    if (block->first)
        memset(scratch, 0xFF, sizeof(dnl_held_patch));
    if (!g->src_in_place)
        dnl_fill_patch(job, &box, number, (dnl_held_patch *)(void *)scratch, to);
}

/* Adds a box to the sums of the terms, starting with `from`. After the last comes the bias. With a
 * dynamic width there is one row, and each of its pixels is a term of the kernel's. */
static void dnl_add_terms(const dnl_gradient *g, const dnl_gradient_block *block, int64_t from,
                          bool first)
{
    static const uint32_t ones[] = {0x3F800000, 0x3F803F80}; /* one f32, and two bf16 */
    const dnl_convolver *c = &g->base;
    const dnl_box *box = &block->box;
    bool dynamic = c->problem.dynamic_width, last_cols = box->width < c->patch.width && !dynamic;
    int src = g->swapped ? DNL_SLOT_B : DNL_SLOT_A, diff = g->swapped ? DNL_SLOT_A : DNL_SLOT_B;
    dnl_region ahead[DNL_GRADIENT_REGIONS];
    dnl_call call;
    call.ahead = ahead;
    call.count = dynamic ? box->width : box->rows * (c->patch.paired ? 1 : box->planes);
    call.partials = !first;
    int64_t end = g->terms.count + (g->has_bias && block->input == 0);
    for (int64_t group = 0; group < box->groups; group++) {
        const char *pixels = block->patch + group * c->problem.inputs * c->patch.channel;
        call.slot[diff] = (char *)block->diff + group * c->problem.outputs * g->diff_channel;
        for (int64_t term = from; term < end; term++) {
            bool is_bias = term == g->terms.count;
            if (c->far_images && !is_bias)
                dnl_list_rows_ahead(block->ahead, group * g->terms.count + term,
                                    g->terms.count * box->groups, ahead, DNL_COUNT(ahead));
            call.rows = g->swapped ? block->outputs : is_bias ? 1 : g->terms.k;
            call.pairs = g->lines[is_bias];
            call.slot[src] = is_bias ? (char *)&ones[c->patch.paired]
                                     : (char *)pixels + dnl_term_offset(g, term);
            call.slot[DNL_SLOT_PARTIAL] = block->sums + group * g->group_bytes +
                                          (is_bias ? g->bias_offset : term * g->term_bytes);
            dnl_call_kernel(&g->kernels[is_bias][last_cols][block->outputs < c->outputs], &call);
        }
    }
}

static void dnl_add_box_directly(const dnl_gradient *g, const dnl_gradient_block *block)
{
    dnl_add_terms(g, block, 0, block->first);
}

static inline int64_t dnl_input_blocks(const dnl_gradient *g)
{
    return g->inputs ? dnl_div_up(g->base.problem.inputs, g->inputs) : 1;
}

DNL_COLD static int64_t dnl_tasks_a_split(const dnl_gradient *g)
{
    const dnl_convolver *c = &g->base;
    return dnl_div_up(c->problem.outputs, g->blocks_a_task * c->outputs) *
           dnl_div_up(c->problem.groups, c->patch.groups) * dnl_input_blocks(g);
}

/* Has the block prefetch its outputs of box `number`, and the last of a task's blocks its src. */
DNL_COLD static void dnl_look_at_next_box(const dnl_conv_job *job, int64_t number, bool with_src,
                                          dnl_gradient_block *block)
{
    const dnl_conv_problem *p = &job->c->problem;
    dnl_box box = dnl_locate_box(job, number);
    dnl_view view = dnl_view_of(p->dst_type, p->pixel[DNL_X].stride[DNL_SLOT_DST],
                                p->channel.stride[DNL_SLOT_DST]);
    const char *corner =
        job->frame->call.slot[p->route.dst] + dnl_box_offset(p, &box, block->output, DNL_SLOT_DST);
    dnl_image_rows diff = {dnl_region_in(&view, corner, box.width, box.groups * block->outputs),
                           box.rows, p->pixel[DNL_Y].stride[DNL_SLOT_DST]};
    block->ahead[0] = diff;
    if (with_src)
        block->ahead[1] = dnl_source_rows(job, number);
    for (dnl_image_rows *rows = block->ahead; rows < block->ahead + 2; rows++) {
        if (rows->count > 1 && rows->first.rows == 1 && rows->first.row_bytes == rows->stride) {
            rows->first.row_bytes *= rows->count; /* one region is quicker to list */
            rows->count = 1;
        }
    }
}

static void dnl_gradient_task(void *context, int64_t task, int worker)
{
    const dnl_conv_job *job = (const dnl_conv_job *)context;
    const dnl_convolver *c = job->c;
    const dnl_gradient *g = (const dnl_gradient *)c;
    dnl_gradient_block block;
    int64_t all = c->problem.outputs, wide = g->blocks_a_task * c->outputs;
    int64_t first_output = dnl_next_digit(&task, dnl_div_up(all, wide)) * wide,
            end_output = dnl_min(first_output + wide, all);
    block.input = dnl_next_digit(&task, dnl_input_blocks(g)) * g->inputs;
    int64_t groups = dnl_next_digit(&task, job->group_blocks), split = task;
    int64_t boxes = job->tasks / job->output_blocks / job->group_blocks;
    int64_t first = boxes * split / g->splits, end = boxes * (split + 1) / g->splits;

    char *scratch = job->scratch + worker * dnl_conv_worker_bytes(c);
    char *sums = job->prepared + split * g->split_bytes +
                 groups * c->patch.groups * g->group_bytes + block.input * g->step_bytes;
    dnl_patch_job patches = job->patches;
    patches.problem = &g->source;
    if (patches.src) /* an empty tensor may have no address */
        patches.src += block.input * c->problem.src_channel;
    block.scratch = scratch + DNL_CACHE_LINE + dnl_round_up(c->patch.bytes, DNL_CACHE_LINE);
    for (int64_t box = first; box < end; box++) {
        int64_t number = box * job->group_blocks + groups;
        block.box = dnl_locate_box(job, number);
        block.first = box == first;
        block.last = box + 1 == end;
        dnl_stage_src(g, &patches, number, scratch, &block);
        for (block.output = first_output; block.output < end_output; block.output += c->outputs) {
            block.outputs = dnl_min(c->outputs, all - block.output);
            block.new_patch = block.output == first_output;
            block.sums = sums + block.output * g->output_bytes;
            block.ahead[0].count = block.ahead[1].count = 0;
            if (c->far_images && box + 1 < boxes)
                dnl_look_at_next_box(job, number + job->group_blocks,
                                     block.output + block.outputs == end_output, &block);
            dnl_stage_diff(g, job->frame->call.slot[c->problem.route.dst], &block);
            g->add_box(g, &block);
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

    dnl_spread(frame, c->workers, g->splits * g->tasks_a_split, dnl_gradient_task, &job);
}

#endif
