/* A patch: the part of src that one box of outputs needs, copied into a worker's scratch with its
 * padding around it. Whatever src's layout and type, the kernels then see one of two layouts,
 *
 *     [row][column][channel]  with channels in the lanes,
 *     [row][channel][column]  (planar) with pixels in the lanes,
 *
 * in which a tap is just an offset. Along an axis whose taps lie far apart, or where a kernel
 * cannot follow the stride, each tap gets a copy of its own instead, as further channels: the axis
 * is folded. */
#ifndef DNL_OPS_CONV_PATCH_H
#define DNL_OPS_CONV_PATCH_H

#include "../pack.h"
#include "mover.h"
#include "problem.h"

typedef struct dnl_conv_patch {
    dnl_type type;
    bool planar, folded[DNL_AXES];
    bool trimmed[DNL_AXES]; /* see trim.h */
    bool paired;            /* an element is 32 bits, with a half for each of two planes */
    bool seamless;          /* one row's outputs run on into the next's, and likewise the planes' */
    bool in_place; /* it has src's strides, so src itself serves a box that meets no padding */
    int64_t planes, rows, width, groups; /* of the largest box */
    int64_t channels;                    /* of one fold, with any padding */

    /* Bytes to the next channel and the next element, tap and output along each axis. */
    int64_t channel, element[DNL_AXES], tap[DNL_AXES], output[DNL_AXES];
    int64_t plane, bytes, channels_a_move;
    bool flat_rows;        /* a row is one run of elements, in src as here */
    bool by_planes;        /* a move takes all the rows of one channel, or all the flat rows */
    int zero_point, shift; /* padding is the number in this slot, if it is not 0, plus this */
    dnl_type zero_type;
    dnl_mover movers[2]; /* [the second of a pair] */
} dnl_conv_patch;

static inline int dnl_element_size(const dnl_conv_patch *patch)
{
    return patch->paired ? 4 : dnl_type_size(patch->type);
}

/* The elements along an axis that some outputs need. */
static inline int64_t dnl_patch_extent(const dnl_axis *axis, bool folded, int64_t outputs)
{
    return folded ? outputs : (outputs - 1) * axis->stride + (axis->taps - 1) * axis->dilation + 1;
}

/* Where the windows just touch, whole rows are quicker to copy. */
static bool dnl_is_smaller_folded(const dnl_axis *axis, int64_t outputs)
{
    return axis->taps * outputs < dnl_patch_extent(axis, false, outputs) + (axis->stride == 1);
}

static inline int64_t dnl_folds_along(const dnl_conv_patch *patch, const dnl_conv_problem *p,
                                      int axis)
{
    return patch->folded[axis] ? p->axis[axis].taps : 1;
}

static int64_t dnl_patch_folds(const dnl_conv_patch *patch, const dnl_conv_problem *p)
{
    return dnl_folds_along(patch, p, DNL_Z) * dnl_folds_along(patch, p, DNL_Y) *
           dnl_folds_along(patch, p, DNL_X);
}

/* Fills in the strides from the fields before them. A pixel's channels are padded to a multiple of
 * `pixel_unit` bytes. */
DNL_COLD static void dnl_lay_out_patch(dnl_conv_patch *patch, const dnl_conv_problem *p,
                                       int64_t pixel_unit)
{
    enum { CROWDING_BYTES = 512 };
    int64_t size = dnl_element_size(patch), depth = patch->channels * dnl_patch_folds(patch, p);
    int64_t width = dnl_patch_extent(&p->axis[DNL_X], patch->folded[DNL_X], patch->width);
    int64_t pixel = dnl_round_up(depth * size, pixel_unit);
    patch->channel = patch->planar ? dnl_odd_lines(width * size) : size;
    patch->element[DNL_X] = patch->planar            ? size
                            : pixel % CROWDING_BYTES ? pixel
                                                     : dnl_odd_lines(pixel);
    int64_t row = width * patch->element[DNL_X];
    patch->element[DNL_Y] = patch->planar     ? depth * patch->channel
                            : patch->seamless ? row
                                              : dnl_odd_lines(row);
    patch->element[DNL_Z] = 0;
    for (int i = 0; i < DNL_AXES && patch->in_place; i++)
        patch->element[i] = p->axis[i].in > 1 || i == DNL_X ? p->axis[i].src_stride
                                                            : width * p->axis[DNL_X].src_stride;

    int64_t fold = patch->channels * patch->channel;
    for (int i = DNL_AXES - 1; i >= 0; i--) {
        /* A step that is never taken may be far too long to count in bytes. */
        const dnl_axis *axis = &p->axis[i];
        patch->tap[i] =
            patch->folded[i] ? fold : (axis->taps > 1 ? axis->dilation : 1) * patch->element[i];
        patch->output[i] =
            (patch->folded[i] || axis->out == 1 ? 1 : axis->stride) * patch->element[i];
        fold *= dnl_folds_along(patch, p, i);
    }
    patch->planes = dnl_max(patch->planes, 1);
    int64_t plane = dnl_patch_extent(&p->axis[DNL_Y], patch->folded[DNL_Y], patch->rows) *
                    patch->element[DNL_Y];
    patch->plane = patch->paired ? 0 : plane;
    /* Kernels may read a vector past the end. */
    patch->bytes = (patch->planes - 1) * patch->plane + plane + DNL_CACHE_LINE;
    if (patch->in_place && !dnl_has_padding(p))
        patch->bytes = 0;
}

/* ---- Filling it ------------------------------------------------------------------------------ */

/* Along one axis and for one fold: the patch's elements from `first` to `end` are inside src, and
 * element i is src's `origin + i * step`. */
typedef struct dnl_reach {
    int64_t extent, first, end, origin, step;
} dnl_reach;

static inline dnl_reach dnl_reach_of(const dnl_axis *axis, bool folded, int64_t fold, int64_t in,
                                     int64_t start, int64_t outputs)
{
    dnl_reach r = {dnl_patch_extent(axis, folded, outputs), 0, 0,
                   start * axis->stride + fold * axis->dilation - axis->pad,
                   folded ? axis->stride : 1};
    r.first = r.origin >= 0 ? 0 : dnl_min(dnl_div_up(-r.origin, r.step), r.extent);
    r.end =
        r.origin >= in
            ? 0
            : dnl_min(r.step == 1 ? in - r.origin : dnl_div_up(in - r.origin, r.step), r.extent);
    r.end = dnl_max(r.end, r.first);
    return r;
}

/* What a worker's patch holds, so that its next task need not copy the same again. */
typedef struct dnl_held_patch {
    int64_t box, x; /* the box's number, and its first column; -1 at first */
} dnl_held_patch;

typedef struct dnl_patch_job {
    const dnl_conv_patch *patch;
    const dnl_conv_problem *problem;
    const char *src, *zero_point;
    int64_t in_width;
    int16_t padding;
} dnl_patch_job;

static int32_t dnl_read_integer(const void *at, dnl_type type)
{
    return type == DNL_S32  ? *(const int32_t *)at
           : type == DNL_S8 ? *(const int8_t *)at
                            : *(const uint8_t *)at;
}

/* Padding is stored as src's zero point, so that must be a value of src's type. */
static bool dnl_can_pad_with(int32_t zero_point, dnl_type src)
{
    return src == DNL_S8 ? zero_point >= INT8_MIN && zero_point <= INT8_MAX
                         : zero_point >= 0 && zero_point <= UINT8_MAX;
}

static dnl_patch_job dnl_start_patches(const dnl_conv_patch *patch, const dnl_conv_problem *p,
                                       const dnl_frame *frame, int64_t in_width)
{
    dnl_patch_job job = {patch, p,        frame->call.slot[p->route.a] + p->offset[DNL_SLOT_A],
                         NULL,  in_width, 0};
    job.zero_point = patch->zero_point ? frame->call.slot[patch->zero_point] : NULL;
    if (dnl_is_integer(patch->type))
        job.padding =
            (int16_t)((job.zero_point ? dnl_read_integer(job.zero_point, patch->zero_type) : 0) +
                      patch->shift);
    return job;
}

static inline const char *dnl_image_of_box(const dnl_patch_job *job, const dnl_box *box)
{
    const dnl_conv_problem *p = job->problem;
    return job->src + box->image * p->batch.stride[DNL_SLOT_A] +
           box->group * p->inputs * p->src_channel;
}

static void dnl_fill_padding(const dnl_patch_job *job, char *at, int64_t bytes)
{
    if (job->padding == 0 || job->patch->type != DNL_S16)
        memset(at, job->padding & 0xFF, (size_t)bytes);
    else
        for (int64_t i = 0; i < bytes; i += 2)
            memcpy(at + i, &job->padding, 2);
}

/* Pads the pixels from `first` to `end` in one fold of a row. */
static void dnl_pad_row(const dnl_patch_job *job, char *row, int64_t first, int64_t end)
{
    const dnl_conv_patch *patch = job->patch;
    int64_t pitch = patch->element[DNL_X];
    if (first == end)
        return;
    if (patch->planar)
        for (int64_t i = 0; i < patch->channels; i++)
            dnl_fill_padding(job, row + i * patch->channel + first * pitch, (end - first) * pitch);
    else if (dnl_patch_folds(patch, job->problem) == 1)
        dnl_fill_padding(job, row + first * pitch, (end - first) * pitch);
    else
        for (int64_t i = first; i < end; i++)
            dnl_fill_padding(job, row + i * pitch, patch->channels * patch->channel);
}

/* Finds what one fold of a box's first plane takes from src. If that is nothing, it has no rows. */
static inline void dnl_reach_of_fold(const dnl_patch_job *job, const dnl_box *box, int64_t fold,
                                     dnl_reach reach[DNL_AXES])
{
    const dnl_conv_problem *p = job->problem;
    const int64_t start[] = {box->z, box->y, box->x}, outputs[] = {1, box->rows, box->width};
    for (int i = DNL_X; i >= 0; i--)
        reach[i] = dnl_reach_of(&p->axis[i], job->patch->folded[i],
                                dnl_next_digit(&fold, dnl_folds_along(job->patch, p, i)),
                                i == DNL_X ? job->in_width : p->axis[i].in, start[i], outputs[i]);
    if (reach[DNL_Z].first == reach[DNL_Z].end || reach[DNL_X].first == reach[DNL_X].end)
        reach[DNL_Y].end = reach[DNL_Y].first;
}

static void dnl_pad_fold(const dnl_patch_job *job, const dnl_reach reach[DNL_AXES],
                         bool has_margins, char *to)
{
    const dnl_conv_patch *patch = job->patch;
    dnl_reach y = reach[DNL_Y], x = reach[DNL_X];
    int64_t all_rows =
        dnl_patch_extent(&job->problem->axis[DNL_Y], patch->folded[DNL_Y], patch->rows);
    for (int64_t row = 0; row < (has_margins ? y.extent : all_rows); row++) {
        char *at = to + row * patch->element[DNL_Y];
        if (row < y.extent && (row < y.first || row >= y.end))
            dnl_pad_row(job, at, x.first, x.end);
        if (!has_margins) {
            dnl_pad_row(job, at, 0, x.first);
            dnl_pad_row(job, at, x.end, x.extent);
        }
    }
}

static void dnl_copy_fold(const dnl_patch_job *job, const dnl_box *box,
                          const dnl_reach reach[DNL_AXES], const dnl_mover *mover, char *to)
{
    const dnl_conv_patch *patch = job->patch;
    const dnl_conv_problem *p = job->problem;
    const dnl_axis *axis = p->axis;
    dnl_reach y = reach[DNL_Y], x = reach[DNL_X];
    if (y.first == y.end)
        return;

    const char *from = dnl_image_of_box(job, box) + reach[DNL_Z].origin * axis[DNL_Z].src_stride +
                       (x.origin + x.first * x.step) * axis[DNL_X].src_stride;
    dnl_call call;
    call.slot[DNL_SLOT_B] = (char *)job->zero_point;
    int64_t channels = box->groups * p->inputs, rows = patch->by_planes ? y.end - y.first : 1;
    int64_t pixels = (x.end - x.first) * (patch->flat_rows ? channels : 1);
    for (int64_t channel = 0; channel < channels; channel += patch->channels_a_move) {
        for (int64_t row = y.first; row < y.end; row += rows) {
            call.slot[DNL_SLOT_A] = (char *)from +
                                    (y.origin + row * y.step) * axis[DNL_Y].src_stride +
                                    channel * p->src_channel;
            call.slot[DNL_SLOT_DST] = to + row * patch->element[DNL_Y] +
                                      x.first * patch->element[DNL_X] + channel * patch->channel;
            dnl_move_row(mover, &call, pixels,
                         patch->by_planes || patch->flat_rows
                             ? rows
                             : dnl_min(patch->channels_a_move, channels - channel));
        }
    }
}

/* Makes `to` hold the box with the given number. Returns false if it did already. */
static bool dnl_fill_patch(const dnl_patch_job *job, const dnl_box *box, int64_t number,
                           dnl_held_patch *held, char *to)
{
    const dnl_conv_patch *patch = job->patch;
    if (held->box == number)
        return false;
    /* Channels of padding are written only here, and so are a planar patch's many small margins. */
    bool clears = held->box < 0 &&
                  (patch->planar || (patch->type != DNL_F32 &&
                                     patch->channels > patch->groups * job->problem->inputs));
    if (clears)
        dnl_fill_padding(job, to, patch->bytes);
    bool has_margins = clears || held->x == box->x; /* the columns of padding are in place */
    held->box = number;
    held->x = box->planes == patch->planes ? box->x : -1;

    const dnl_conv_problem *p = job->problem;
    dnl_box one = *box;
    for (int64_t plane = 0; plane < box->planes && p->inputs > 0; plane++, to += patch->plane) {
        for (int64_t i = 0, folds = dnl_patch_folds(patch, p); i < folds; i++) {
            /* The second of a pair only adds its halves: the first has left zeros in them all. */
            bool second = patch->paired && plane;
            char *fold = to + i * patch->channels * patch->channel;
            dnl_reach reach[DNL_AXES];
            dnl_reach_of_fold(job, &one, i, reach);
            if (!second)
                dnl_pad_fold(job, reach, has_margins, fold);
            dnl_copy_fold(job, &one, reach, &patch->movers[second], fold);
        }
        ++*(dnl_plane_dim(p) == &p->batch ? &one.image : &one.z);
    }
    return true;
}

#endif
