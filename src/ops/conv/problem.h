/* The one problem that every pass of convolution is turned into: a forward convolution in three
 * dimensions, on strided views. Along each axis,
 *
 *     dst[o] = sum over taps t of weights[t] * src[o * stride + t * dilation - pad]
 *
 * where src is zero outside its size, and pad may be negative. */
#ifndef DNL_OPS_CONV_PROBLEM_H
#define DNL_OPS_CONV_PROBLEM_H

#include "../output.h"

enum { DNL_Z, DNL_Y, DNL_X, DNL_AXES };

typedef struct dnl_axis {
    int64_t in, out, taps, stride, dilation, pad;
    int64_t src_stride, tap_stride; /* bytes */
} dnl_axis;

/* A width that follows a run's length: (length * times + plus) / over, and at least 0. */
typedef struct dnl_width_rule {
    int64_t times, plus, over;
} dnl_width_rule;

typedef struct dnl_conv_problem {
    dnl_route route; /* src is A, and the weights are B */
    dnl_type src_type, weights_type, dst_type;
    int64_t groups, inputs, outputs; /* the channels of one group */
    dnl_axis axis[DNL_AXES];
    int64_t src_channel, weights_group, weights_input, weights_output; /* strides */

    /* dst's dimensions, with its strides and those of the epilogue's operands. The batch has src's
     * too. */
    dnl_dim batch, channel, pixel[DNL_AXES];
    int64_t offset[DNL_MAX_SLOTS]; /* of the views, from the slots */

    bool has_zero_point, dynamic_width;
    dnl_width_rule in_width, out_width;
} dnl_conv_problem;

static inline int64_t dnl_width_for(dnl_width_rule rule, int64_t length)
{
    return dnl_max(length * rule.times + rule.plus, 0) / rule.over;
}

static inline int64_t dnl_conv_taps(const dnl_conv_problem *p)
{
    return p->axis[DNL_Z].taps * p->axis[DNL_Y].taps * p->axis[DNL_X].taps;
}

/* Whether any of `count` outputs from `first` has a tap outside a src of size `in`. */
static inline bool dnl_meets_padding(const dnl_axis *axis, int64_t in, int64_t first, int64_t count)
{
    return first * axis->stride < axis->pad ||
           (first + count - 1) * axis->stride + (axis->taps - 1) * axis->dilation - axis->pad >= in;
}

/* A width that varies may end in padding, even if the largest does not. */
DNL_COLD static bool dnl_has_padding(const dnl_conv_problem *p)
{
    for (const dnl_axis *axis = p->axis; axis < p->axis + DNL_AXES; axis++)
        if (dnl_meets_padding(axis, axis->in, 0, axis->out))
            return true;
    return p->dynamic_width;
}

/* Of src and dst together. */
DNL_COLD static double dnl_image_bytes(const dnl_setup *s, const dnl_conv_problem *p)
{
    return (double)dnl_extent_of(&s->operands[p->route.a].tensor).bytes +
           (double)dnl_extent_of(&s->operands[p->route.dst].tensor).bytes;
}

/* The sizes of one run. */
typedef struct dnl_conv_sizes {
    int64_t batch, in_width, out_width;
} dnl_conv_sizes;

/* Returns false if there is nothing to do. With no frame, the sizes are the largest. */
static inline bool dnl_size_conv(const dnl_conv_problem *p, const dnl_frame *frame,
                                 dnl_conv_sizes *sizes)
{
    bool varies = p->dynamic_width && frame;
    sizes->batch = dnl_size_in_run(&p->batch, frame);
    sizes->in_width = varies ? dnl_width_for(p->in_width, frame->length) : p->axis[DNL_X].in;
    sizes->out_width = varies ? dnl_width_for(p->out_width, frame->length) : p->axis[DNL_X].out;
    return !varies || (sizes->in_width > 0 && sizes->out_width > 0);
}

/* A plane is all the rows at one depth of one image. The next is one deeper, or in a flat image, in
 * the next image. */
static inline const dnl_dim *dnl_plane_dim(const dnl_conv_problem *p)
{
    return p->axis[DNL_Z].out > 1 ? &p->pixel[DNL_Z] : &p->batch;
}

/* A box of outputs, for some of the groups: part of a plane, or several whole ones. */
typedef struct dnl_box {
    int64_t image, z, y, x, group;
    int64_t planes, rows, width, groups;
} dnl_box;

/* Where a slot has the box's first element, with `output` as the channel in its first group. */
static inline int64_t dnl_box_offset(const dnl_conv_problem *p, const dnl_box *box, int64_t output,
                                     int slot)
{
    return p->offset[slot] + box->image * p->batch.stride[slot] +
           (box->group * p->outputs + output) * p->channel.stride[slot] +
           box->z * p->pixel[DNL_Z].stride[slot] + box->y * p->pixel[DNL_Y].stride[slot] +
           box->x * p->pixel[DNL_X].stride[slot];
}

static int64_t dnl_gcd(int64_t a, int64_t b)
{
    return b == 0 ? a : dnl_gcd(b, a % b);
}

/* A number whose product with `a` is 1 modulo `m`. The two have no common factor. */
DNL_COLD static int64_t dnl_modular_inverse(int64_t a, int64_t m)
{
    a %= m;
    return a <= 1 ? 1 : (1 + m * (a - dnl_modular_inverse(m, a))) / a;
}

/* The adjoint of an axis, which spreads each of its outputs over its inputs, is a convolution too,
 * if every stride-th input is taken apart from the rest. Those from `phase` meet only some of the
 * taps, in reverse. Returns the offset of the first of those. */
DNL_COLD static int64_t dnl_phase_of_adjoint(const dnl_axis *forward, int64_t phase,
                                             dnl_axis *adjoint)
{
    int64_t stride = forward->stride, common = dnl_gcd(stride, forward->dilation),
            every = stride / common;
    /* A tap is met if tap * dilation is phase + pad, modulo the stride. */
    int64_t wanted = (phase + forward->pad) % stride;
    int64_t first =
        wanted / common * dnl_modular_inverse(forward->dilation / common, every) % every;
    int64_t last = wanted % common == 0 && first < forward->taps
                       ? forward->taps - 1 - (forward->taps - 1 - first) % every
                       : -1;
    adjoint->in = forward->out;
    adjoint->out = dnl_div_up(forward->in - phase, stride);
    adjoint->taps = last < 0 ? 0 : last / every + 1;
    adjoint->stride = 1;
    adjoint->dilation = forward->dilation / common;
    adjoint->pad = (last * forward->dilation - phase - forward->pad) / stride;
    adjoint->tap_stride = adjoint->taps > 1 ? -every * forward->tap_stride : 0;
    return dnl_max(last, 0) * forward->tap_stride;
}

#endif
