/* Depthwise convolution. Each channel is its own sum, so with channels in the lanes it is
 * elementwise math, and the kernel is a lane program: it makes a run of neighbouring pixels at
 * once, loading each input and each weight once for them all.
 *
 * It does so little with each input that a copy into a patch would double its time. So a
 * channels-last image is read in place. Each row of taps then has a slot of its own, which points
 * into the image or at a row of padding. */
#ifndef DNL_OPS_CONV_DEPTHWISE_H
#define DNL_OPS_CONV_DEPTHWISE_H

#include "forward_plan.h"
#include "weights.h"

enum { DNL_MAX_RUN = 16, DNL_MAX_ROW_TAPS = 16, DNL_MAX_SEGMENTS = 5 };
enum { DNL_WIDEST_DEPTHWISE_BOX = 256 }; /* unless it is a row of a channels-last image */

/* Runs along a row that one kernel makes. */
typedef struct dnl_segment {
    int64_t first, run, runs;
    dnl_kernel kernels[2]; /* [the last channels] */
} dnl_segment;

/* Where a row's inputs are: in the patch, or in src. */
typedef struct dnl_row_source {
    int64_t tap[DNL_AXES], output; /* bytes; in place, only the tap along a row counts */
    bool in_place;
    int slots;     /* that its kernels use, */
    dnl_dim pixel; /* and their strides from one output to the next */
    int count;
    dnl_segment segments[DNL_MAX_SEGMENTS];
} dnl_row_source;

typedef struct dnl_depthwise {
    dnl_convolver base;
    const dnl_mapper *copy;
    int64_t run;
    int chains;         /* a short run has two sums for each pixel, for alternate rows of taps */
    bool prefetches;    /* the row of src that the next row of outputs adds */
    bool writes_dst;    /* its own kernels run the epilogue */
    int64_t tap_bytes;  /* the weights are [tap][channel] */
    int64_t sums_pixel; /* 0 if the kernels write dst themselves */
    dnl_row_source patch, image;
    const char *zeros; /* that row; null if it holds a zero point, and so ends a worker's scratch */
    int64_t padding_bytes;
} dnl_depthwise;

static inline bool dnl_is_depthwise(const dnl_conv_problem *p)
{
    return p->groups > 1 && p->inputs == 1 && p->outputs == 1;
}

/* ---- Running --------------------------------------------------------------------------------- */

static inline int dnl_rows_of_taps(const dnl_conv_problem *p)
{
    return (int)(p->axis[DNL_Z].taps * p->axis[DNL_Y].taps);
}

/* Points the slots after the epilogue's at the rows of src for one row of a box. Returns the row
 * below the last, if there is one. */
static const char *dnl_aim_at_rows(const dnl_depthwise *d, const dnl_conv_block *block, int64_t row,
                                   dnl_call *call)
{
    const dnl_conv_problem *p = &d->base.problem;
    const dnl_axis *z = &p->axis[DNL_Z], *y = &p->axis[DNL_Y], *x = &p->axis[DNL_X];
    const dnl_box *box = &block->box;
    const char *image = dnl_image_of_box(block->patches, box) + box->x * d->image.output,
               *next = NULL;
    const char *padding =
        d->zeros ? d->zeros : block->scratch + d->base.scratch_bytes - d->padding_bytes;
    char **slot = &call->slot[p->route.slots];
    for (int64_t i = 0; i < z->taps; i++) {
        int64_t depth = box->z * z->stride + i * z->dilation - z->pad;
        for (int64_t j = 0; j < y->taps; j++, slot++) {
            int64_t height = (box->y + row) * y->stride + j * y->dilation - y->pad;
            bool inside = depth >= 0 && depth < z->in && height >= 0 && height < y->in;
            *slot = (char *)(inside ? image + depth * z->src_stride + height * y->src_stride
                                    : padding + dnl_max(x->pad, 0) * x->src_stride);
            next = inside && height + 1 < y->in ? *slot + y->src_stride : NULL;
        }
    }
    return next;
}

/* Makes one row of a box. */
static void dnl_run_segments(const dnl_depthwise *d, const dnl_conv_block *block, int64_t row)
{
    const dnl_convolver *c = &d->base;
    const dnl_conv_problem *p = &c->problem;
    const dnl_row_source *source = block->patch ? &d->patch : &d->image;
    const dnl_box *box = &block->box;
    dnl_region ahead[2];
    ahead[0].rows = ahead[1].rows = 0;
    dnl_call call;
    call.ahead = ahead;
    call.slot[DNL_SLOT_A] =
        block->patch ? (char *)block->patch + row * c->patch.output[DNL_Y] : NULL;
    call.slot[DNL_SLOT_B] = (char *)block->weights + 4 * box->group;
    call.slot[DNL_SLOT_PARTIAL] = NULL;
    dnl_aim_at_output(c, block, row, 0, &call);
    if (d->sums_pixel)
        call.slot[DNL_SLOT_DST] =
            block->scratch + (c->rows_run_on ? row * box->width * d->sums_pixel : 0);
    const char *next = block->patch ? NULL : dnl_aim_at_rows(d, block, row, &call);

    /* From the patch into the sums, a row's last run may overhang. */
    bool overhangs = d->sums_pixel && block->patch;
    int64_t width = overhangs ? dnl_round_up(box->width, d->run) : box->width;
    for (int64_t i = 0, x = 0; x < width; i++) {
        const dnl_segment *part = &source->segments[i];
        call.rows = part->runs * part->run <= width - x ? part->runs : (width - x) / part->run;
        int64_t pixels = call.rows * part->run;
        if (d->prefetches && next) {
            dnl_view view = dnl_view_of(p->src_type, source->output, p->src_channel);
            ahead[0] = dnl_region_in(&view, next + x * source->output, pixels, box->groups);
        }
        if (pixels > 0)
            dnl_call_kernel(&part->kernels[box->groups < c->patch.groups && !overhangs], &call);
        x += pixels;
        dnl_move_along(call.slot, source->slots, &source->pixel, x < width ? pixels : 0);
    }
    int64_t first = c->rows_run_on ? 0 : row;
    if (d->sums_pixel && (!c->rows_run_on || row + 1 == box->rows))
        dnl_finish_rows(c, block, first, row + 1 - first, block->scratch, 0);
}

static void dnl_compute_depthwise(const dnl_convolver *c, dnl_conv_block *block)
{
    const dnl_depthwise *d = (const dnl_depthwise *)c;
    if (!block->patch && !d->zeros && d->padding_bytes > 0)
        memset(block->scratch + c->scratch_bytes - d->padding_bytes,
               dnl_read_integer(block->patches->zero_point, c->patch.zero_type),
               (size_t)d->padding_bytes);
    for (int64_t row = 0; row < block->box.rows; row++)
        dnl_run_segments(d, block, row);
}

static void dnl_prepare_depthwise(const dnl_convolver *c, const char *weights, char *prepared,
                                  int64_t part)
{
    (void)part;
    memset(prepared, 0, (size_t)c->prepared_bytes);
    dnl_copy_weights(((const dnl_depthwise *)c)->copy, weights, prepared);
}

/* ---- The program ----------------------------------------------------------------------------- */

typedef struct dnl_run_writer {
    dnl_program program;
    const dnl_depthwise *d;
    const dnl_row_source *source;
    const dnl_segment *segment;
    dnl_value zero_point; /* of an image that is read in place */
    dnl_value sums[DNL_MAX_RUN];
} dnl_run_writer;

/* The input of one pixel and tap, in the given row. In place, it may be padding. */
static dnl_value dnl_load_input(dnl_run_writer *w, dnl_place place, int64_t pixel, int64_t tap)
{
    const dnl_axis *x = &w->d->base.problem.axis[DNL_X];
    int64_t column = (w->segment->first + pixel) * x->stride + tap * x->dilation - x->pad;
    if (w->source->in_place && w->d->base.patch.width == x->out && (column < 0 || column >= x->in))
        return dnl_lane_float(&w->program, 0);
    place.offset += pixel * w->source->output + tap * w->source->tap[DNL_X];
    dnl_value input = dnl_lane_load(&w->program, place);
    if (w->zero_point != DNL_NO_VALUE)
        input = dnl_lane_binary(&w->program, DNL_LANE_ISUB, input, w->zero_point);
    return dnl_lane_widen(&w->program, place.type, input);
}

/* Adds one row of taps to the sums, input by input. */
DNL_COLD static void dnl_write_tap_row(dnl_run_writer *w, int64_t first_tap, dnl_place row,
                                       dnl_value *sums)
{
    int64_t taps = w->d->base.problem.axis[DNL_X].taps, uses = w->segment->run * taps;
    int64_t output = w->source->output, step = w->source->tap[DNL_X];
    dnl_value weights[DNL_MAX_ROW_TAPS];
    bool done[DNL_MAX_RUN * DNL_MAX_ROW_TAPS] = {false};
    for (int64_t tap = 0; tap < taps; tap++) {
        dnl_place place = {DNL_SLOT_B, DNL_F32, (first_tap + tap) * w->d->tap_bytes};
        weights[tap] = dnl_lane_load(&w->program, place);
    }
    for (int64_t i = 0; i < uses; i++) {
        if (done[i])
            continue;
        dnl_value input = dnl_load_input(w, row, i / taps, i % taps);
        for (int64_t j = i; j < uses; j++) {
            if ((j / taps - i / taps) * output + (j % taps - i % taps) * step != 0)
                continue;
            dnl_value *sum = &sums[j / taps], weight = weights[j % taps];
            *sum = *sum == DNL_NO_VALUE ? dnl_lane_mul(&w->program, weight, input)
                                        : dnl_lane_fma(&w->program, weight, input, *sum);
            done[j] = true;
        }
    }
}

DNL_COLD static void dnl_write_run(dnl_run_writer *w, dnl_output out)
{
    const dnl_conv_problem *p = &w->d->base.problem;
    const dnl_axis *axis = p->axis;
    for (int i = 0; i < DNL_MAX_RUN; i++)
        w->sums[i] = DNL_NO_VALUE;
    if (w->source->in_place && w->d->base.patch.zero_point)
        w->zero_point = dnl_load_operand(&w->program, &out, w->d->base.patch.zero_point);
    int64_t height = axis[DNL_Y].taps;
    for (int row = 0; row < dnl_rows_of_taps(p); row++) {
        dnl_place in_patch = {DNL_SLOT_A, DNL_F32,
                              row / height * w->source->tap[DNL_Z] +
                                  row % height * w->source->tap[DNL_Y]};
        dnl_place in_src = {p->route.slots + row, p->src_type,
                            w->source->in_place ? -axis[DNL_X].pad * axis[DNL_X].src_stride : 0};
        dnl_write_tap_row(w, row * axis[DNL_X].taps, w->source->in_place ? in_src : in_patch,
                          w->sums + row % w->d->chains * w->d->run);
    }
    /* Sums of 8-bit products are exact in f32, for as many taps as are allowed. */
    for (out.step = 0; out.step < w->segment->run; out.step++) {
        dnl_value sum = w->sums[out.step];
        if (w->d->chains > 1)
            sum = dnl_lane_add(&w->program, sum, w->sums[w->d->run + out.step]);
        dnl_write_output(&w->program, &out,
                         out.sum_type == DNL_S32 ? dnl_lane_unary(&w->program, DNL_LANE_TO_INT, sum)
                                                 : sum);
    }
}

#endif
