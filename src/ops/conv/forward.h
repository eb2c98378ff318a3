/* What every forward method shares: it cuts dst into boxes and blocks of channels, fills a patch
 * for each box, and has the method make the sums. A method that cannot run the epilogue in its own
 * kernel leaves a row of sums in scratch, for a mover to finish.
 *
 * Constant weights are prepared once. Live ones are prepared into scratch at the start of
 * each run. */
#ifndef DNL_OPS_CONV_FORWARD_H
#define DNL_OPS_CONV_FORWARD_H

#include "ahead.h"
#include "patch.h"

enum { DNL_TASKS_A_WORKER = 4 }; /* so that a slow core's share can go to the others */

typedef struct dnl_convolver dnl_convolver;

/* One task. */
typedef struct dnl_conv_block {
    dnl_box box;
    int64_t output, outputs; /* the channels within each group */
    bool new_patch;

    const char *patch; /* null if the method is to read src */
    const char *weights;
    const dnl_patch_job *patches;

    char *scratch;             /* the method's own */
    dnl_image_rows ahead[2];   /* of dst and of src */
    char *slot[DNL_MAX_SLOTS]; /* at the block's first element of dst */
} dnl_conv_block;

/* The first member of each method's plan. */
struct dnl_convolver {
    dnl_conv_problem problem;
    const char *name;
    double cycles;
    dnl_tile tile;
    dnl_conv_patch patch;
    int64_t outputs;  /* in a block */
    bool whole_boxes; /* the method works on full boxes even at dst's edges */
    bool reads_src; /* it needs a patch only for padding along a row, and none if that has no bytes
                     */
    int workers;
    bool far_images; /* src and dst do not stay in L2 */

    void (*compute)(const dnl_convolver *self, dnl_conv_block *block);
    int64_t scratch_bytes; /* for that */
    /* Preparing the weights is `parts` tasks, and then perhaps one more after those. */
    void (*prepare)(const dnl_convolver *self, const char *weights, char *prepared, int64_t part);
    void (*conclude)(const dnl_convolver *self, char *prepared);
    int64_t parts, prepared_bytes;
    char *prepared; /* null if the weights are live */

    int sums_slot;       /* if not 0, the epilogue finds the weights' sums here, */
    int64_t sums_offset; /* and they are at this offset in the prepared weights */
    dnl_mover finisher;
    bool rows_run_on; /* in the sums as in dst, so the finisher takes a plane's as one */
    int64_t finished_channels, sums_channel; /* how many it takes at a time, and their stride */
};

typedef struct dnl_conv_job {
    const dnl_convolver *c;
    const dnl_frame *frame;
    dnl_conv_sizes sizes;
    dnl_patch_job patches;
    const char *weights;
    char *prepared, *scratch;
    int64_t planes, plane_blocks, output_blocks, row_blocks, col_blocks, group_blocks, tasks;
} dnl_conv_job;

static inline int64_t dnl_conv_worker_bytes(const dnl_convolver *c)
{
    return DNL_CACHE_LINE + dnl_round_up(c->patch.bytes, DNL_CACHE_LINE) +
           dnl_round_up(c->scratch_bytes, DNL_CACHE_LINE);
}

/* Points a call's epilogue at an element of the block. */
static inline void dnl_aim_at_output(const dnl_convolver *c, const dnl_conv_block *block,
                                     int64_t row, int64_t channel, dnl_call *call)
{
    const dnl_conv_problem *p = &c->problem;
    for (int slot = DNL_SLOT_DST; slot < p->route.slots; slot++) {
        int64_t offset = row * p->pixel[DNL_Y].stride[slot] + channel * p->channel.stride[slot];
        call->slot[slot] = offset ? block->slot[slot] + offset : block->slot[slot];
    }
}

/* Finishes `count` rows from `first`, whose sums are `pitch` bytes apart. */
static inline void dnl_finish_rows(const dnl_convolver *c, const dnl_conv_block *block,
                                   int64_t first, int64_t count, char *sums, int64_t pitch)
{
    int64_t together = c->rows_run_on ? count : 1;
    dnl_call call;
    for (int64_t channel = 0, channels = block->box.groups * block->outputs; channel < channels;
         channel += c->finished_channels) {
        for (int64_t row = 0; row < count; row += together) {
            dnl_aim_at_output(c, block, first + row, channel, &call);
            call.slot[DNL_SLOT_A] = sums + row * pitch + channel * c->sums_channel;
            dnl_move_row(&c->finisher, &call, together * block->box.width,
                         dnl_min(c->finished_channels, channels - channel));
        }
    }
}

/* Moves the block's patch, and its part of dst, on to the next plane. */
static inline void dnl_next_plane(const dnl_convolver *c, dnl_conv_block *block)
{
    block->patch += c->patch.plane;
    for (int slot = DNL_SLOT_DST; slot < c->problem.route.slots; slot++)
        if (dnl_plane_dim(&c->problem)->stride[slot])
            block->slot[slot] += dnl_plane_dim(&c->problem)->stride[slot];
}

/* For a method that makes one call for each row and group. It writes a row as soon as it is made,
 * so that is prefetched a row earlier. */
static inline void dnl_look_ahead_from_row(const dnl_conv_block *block, int64_t row, int64_t group,
                                           dnl_region *list)
{
    const dnl_box *box = &block->box;
    dnl_image_rows src[2] = {block->ahead[1], block->ahead[1]};
    src[1].count = 0;
    if (row + 1 < block->ahead[0].count) {
        *list = dnl_parts_of_region(block->ahead[0].first, group, group + 1, box->groups);
        list->start += (row + 1) * block->ahead[0].stride;
        list += list->rows > 0;
    }
    list->rows = 0;
    if (src[0].count > 0)
        dnl_list_rows_ahead(src, row * box->groups + group, box->rows * box->groups, list,
                            DNL_MOST_REGIONS - 2);
}

static void dnl_count_conv_tasks(dnl_conv_job *job)
{
    const dnl_convolver *c = job->c;
    const dnl_conv_problem *p = &c->problem;
    job->output_blocks = dnl_div_up(p->outputs, c->outputs);
    job->row_blocks = dnl_div_up(p->axis[DNL_Y].out, c->patch.rows);
    job->group_blocks = dnl_div_up(p->groups, c->patch.groups);
    job->col_blocks = dnl_div_up(job->sizes.out_width, c->patch.width);
    bool flat = dnl_plane_dim(p) == &p->batch;
    job->planes = flat ? job->sizes.batch : p->axis[DNL_Z].out;
    job->plane_blocks = dnl_div_up(job->planes, c->patch.planes);
    job->tasks = job->output_blocks * job->row_blocks * job->group_blocks * job->col_blocks *
                 job->plane_blocks * (flat ? 1 : job->sizes.batch);
}

static dnl_box dnl_locate_box(const dnl_conv_job *job, int64_t number)
{
    const dnl_conv_patch *patch = &job->c->patch;
    const dnl_conv_problem *p = &job->c->problem;
    dnl_box box;
    box.group = dnl_next_digit(&number, job->group_blocks) * patch->groups;
    box.x = dnl_next_digit(&number, job->col_blocks) * patch->width;
    box.y = dnl_next_digit(&number, job->row_blocks) * patch->rows;
    int64_t plane = dnl_next_digit(&number, job->plane_blocks) * patch->planes;
    bool flat = dnl_plane_dim(p) == &p->batch;
    box.z = flat ? 0 : plane;
    box.image = flat ? plane : number;
    box.planes = dnl_min(patch->planes, job->planes - plane);
    box.rows = dnl_min(patch->rows, p->axis[DNL_Y].out - box.y);
    box.width = dnl_min(patch->width, job->sizes.out_width - box.x);
    box.groups = dnl_min(patch->groups, p->groups - box.group);
    return box;
}

/* The rows that the given box's patch will copy first, if it has folds. */
static dnl_image_rows dnl_source_rows(const dnl_conv_job *job, int64_t number)
{
    const dnl_conv_problem *p = &job->c->problem;
    const dnl_conv_patch *patch = &job->c->patch;
    dnl_box box = dnl_locate_box(job, number);
    dnl_reach reach[DNL_AXES];
    int64_t offset = 0;
    for (int i = 0; i < DNL_AXES; i++) {
        const dnl_axis *axis = &p->axis[i];
        reach[i] = i == DNL_Z   ? dnl_reach_of(axis, true, axis->taps - 1, axis->in, box.z, 1)
                   : i == DNL_Y ? dnl_reach_of(axis, patch->folded[i], 0, axis->in, box.y, box.rows)
                                : dnl_reach_of(axis, patch->folded[i], 0, job->sizes.in_width,
                                               box.x, box.width);
        offset += reach[i].first < reach[i].end
                      ? (reach[i].origin + reach[i].first * reach[i].step) * axis->src_stride
                      : 0;
    }
    dnl_view view = dnl_view_of(p->src_type, p->axis[DNL_X].src_stride, p->src_channel);
    dnl_image_rows rows = {
        dnl_region_in(&view, dnl_image_of_box(&job->patches, &box) + offset,
                      (reach[DNL_X].end - reach[DNL_X].first) * reach[DNL_X].step,
                      box.groups * p->inputs),
        reach[DNL_Y].end - reach[DNL_Y].first, 0};
    rows.stride = rows.count > 1 ? p->axis[DNL_Y].src_stride * reach[DNL_Y].step : 0;
    return rows;
}

static void dnl_look_ahead(const dnl_conv_job *job, int64_t box, dnl_conv_block *block)
{
    const dnl_conv_problem *p = &job->c->problem;
    block->ahead[0].count = block->ahead[1].count = 0;
    if (!job->c->far_images)
        return;
    dnl_view view = dnl_view_of(p->dst_type, p->pixel[DNL_X].stride[DNL_SLOT_DST],
                                p->channel.stride[DNL_SLOT_DST]);
    dnl_image_rows dst = {dnl_region_in(&view, block->slot[DNL_SLOT_DST], block->box.width,
                                        block->box.groups * block->outputs),
                          block->box.rows, p->pixel[DNL_Y].stride[DNL_SLOT_DST]};
    block->ahead[0] = dst;
    if (block->output + block->outputs == p->outputs && (box + 1) * job->output_blocks < job->tasks)
        block->ahead[1] = dnl_source_rows(job, box + 1);
}

/* The outputs that a box's patch must serve. */
static dnl_box dnl_staged_part(const dnl_convolver *c, dnl_box box)
{
    if (c->whole_boxes) {
        box.rows = c->patch.rows;
        box.width = c->patch.width;
    }
    return box;
}

static void dnl_conv_task(void *context, int64_t task, int worker)
{
    const dnl_conv_job *job = (const dnl_conv_job *)context;
    const dnl_convolver *c = job->c;
    const dnl_conv_problem *p = &c->problem;
    dnl_conv_block block;
    block.output = dnl_next_digit(&task, job->output_blocks) * c->outputs;
    block.outputs = dnl_min(c->outputs, p->outputs - block.output);
    block.box = dnl_locate_box(job, task);

    char *scratch = job->scratch + worker * dnl_conv_worker_bytes(c),
         *patch = scratch + DNL_CACHE_LINE;
    dnl_box staged = dnl_staged_part(c, block.box);
    bool copies = !c->reads_src ||
                  (c->patch.bytes > 0 &&
                   dnl_meets_padding(&p->axis[DNL_X], job->sizes.in_width, staged.x, staged.width));
    block.new_patch = copies && dnl_fill_patch(&job->patches, &staged, task,
                                               (dnl_held_patch *)(void *)scratch, patch);
    block.patch = copies ? patch : NULL;
    block.patches = &job->patches;
    block.weights = job->prepared;
    block.scratch = patch + dnl_round_up(c->patch.bytes, DNL_CACHE_LINE);

    dnl_route_slots(block.slot, &p->route, job->frame);
    if (c->sums_slot)
        block.slot[c->sums_slot] = job->prepared + c->sums_offset;
    for (int slot = DNL_SLOT_DST; slot < p->route.slots; slot++) {
        int64_t offset = dnl_box_offset(p, &block.box, block.output, slot);
        if (offset)
            block.slot[slot] += offset;
    }
    dnl_look_ahead(job, task, &block);
    c->compute(c, &block);
}

static void dnl_prepare_task(void *context, int64_t part, int worker)
{
    const dnl_conv_job *job = (const dnl_conv_job *)context;
    (void)worker;
    job->c->prepare(job->c, job->weights + job->c->problem.offset[DNL_SLOT_B], job->prepared, part);
}

static void dnl_prepare_weights(dnl_conv_job *job, int workers)
{
    dnl_spread(job->frame, workers, job->c->parts, dnl_prepare_task, job);
    if (job->c->conclude)
        job->c->conclude(job->c, job->prepared);
}

static void dnl_prepare_constant_weights(const void *plan, const dnl_frame *frame)
{
    dnl_conv_job job;
    job.c = (const dnl_convolver *)plan;
    job.frame = frame;
    job.weights = frame->call.slot[DNL_SLOT_NEW];
    job.prepared = job.c->prepared;
    dnl_prepare_weights(&job, 1);
}

/* Fills in all but the weights. Returns false if there is nothing to do. */
static inline bool dnl_start_conv_job(dnl_conv_job *job, const dnl_convolver *c,
                                      const dnl_frame *frame)
{
    job->c = c;
    job->frame = frame;
    bool has_work = dnl_size_conv(&c->problem, frame, &job->sizes);
    dnl_count_conv_tasks(job);
    job->patches = dnl_start_patches(&c->patch, &c->problem, frame, job->sizes.in_width);
    job->scratch = frame->scratch;
    return has_work;
}

/* Runs tasks that fill patches. Scratch holds nothing from an earlier run. */
static inline void dnl_spread_boxes(dnl_conv_job *job, int workers, int64_t tasks, dnl_task *task)
{
    for (int worker = 0; worker < workers; worker++)
        memset(job->scratch + worker * dnl_conv_worker_bytes(job->c), 0xFF, sizeof(dnl_held_patch));
    dnl_spread(job->frame, workers, tasks, task, job);
}

static void dnl_run_convolver(const void *plan, const dnl_frame *frame)
{
    const dnl_convolver *c = (const dnl_convolver *)plan;
    const dnl_conv_problem *p = &c->problem;
    dnl_conv_job job;
    if (!dnl_start_conv_job(&job, c, frame))
        return;
    job.prepared =
        c->prepared ? c->prepared : frame->scratch + c->workers * dnl_conv_worker_bytes(c);

    double share = (double)(job.sizes.batch * job.sizes.out_width) /
                   (double)(p->batch.size * p->axis[DNL_X].out);
    int workers = dnl_workers_for(c->cycles * share, c->workers);
    job.weights = frame->call.slot[p->route.b];
    if (!c->prepared)
        dnl_prepare_weights(&job, dnl_workers_for((double)c->prepared_bytes / 4, workers));

    dnl_spread_boxes(&job, workers, job.tasks, dnl_conv_task);
}

static dnl_status dnl_admit_zero_point(const dnl_op *op, const dnl_args *args,
                                       const dnl_frame *frame)
{
    const dnl_stage *stage = op->stages;
    while (stage->run != dnl_run_convolver)
        stage = stage->next;
    const dnl_convolver *c = (const dnl_convolver *)stage->plan;
    int32_t zero_point =
        dnl_read_integer(frame->call.slot[c->patch.zero_point], c->patch.zero_type);
    (void)args;
    return dnl_can_pad_with(zero_point, c->problem.src_type) ? DNL_OK : DNL_INVALID;
}

#endif
