/* The adjoint of a convolution, done the way that it is defined: each pixel of src is multiplied by
 * all the taps, and each product is added to the output that it belongs to.
 *
 *     products[pixel][tap][output] = sum over inputs of src[pixel][input] * weights     one product
 *     sums[pixel * stride + tap * dilation - pad] += products[pixel][tap]               a map a tap
 *     dst = epilogue(sums)                                                              a map
 *
 * Beside one convolution for each phase of the strides, this writes dst once and in order, reads
 * live weights where they are, and multiplies no zeros around src. And the taps help a few outputs
 * to fill a register tile. With one input to a group there is nothing to sum, so the adding map
 * multiplies as well.
 *
 * All that happens a window at a time, which fits in cache: some images, some groups or channels,
 * and some slices of the outermost axis. Every window takes the same amount of src, so the last
 * ones overlap those before, and finish only what is new. */
#ifndef DNL_OPS_CONV_SCATTER_H
#define DNL_OPS_CONV_SCATTER_H

#include "../contraction.h"
#include "mover.h"
#include "problem.h"

/* The loops of a window, after its three axes. It may cut the images, one axis, and either the
 * groups or the channels. */
enum { DNL_IMAGES = DNL_AXES, DNL_GROUPS, DNL_CHANNELS, DNL_TAPS, DNL_WINDOW_LOOPS };
enum { DNL_CUTS = 3, DNL_WINDOW_ORDERS = 3 };

/* The order of a window's buffers, innermost first. */
typedef enum dnl_window_order {
    DNL_PIXELS_INNERMOST,
    DNL_CHANNELS_INNERMOST,
    DNL_TAPS_INNERMOST /* as in PyTorch's weights */
} dnl_window_order;

typedef struct dnl_window_buffer {
    int64_t stride[DNL_WINDOW_LOOPS];
    int64_t offset, bytes; /* in a worker's scratch; it has no bytes if it is the user's tensor */
} dnl_window_buffer;

typedef struct dnl_scatter {
    dnl_conv_problem problem; /* its axes are still the layer's, from dst to src */
    dnl_window_order order;
    int cut[DNL_CUTS];
    /* Along each loop: the size of dst, and how much of dst and of src a window has. */
    int64_t total[DNL_WINDOW_LOOPS], made[DNL_WINDOW_LOOPS], taken[DNL_WINDOW_LOOPS];
    dnl_window_buffer src, copy, products, sums;
    int64_t windows, worker_bytes, product_scratch;
    double cycles;
    int workers;

    const dnl_stage *product; /* null if the adder multiplies */
    int weights_slot;
    const dnl_mapper *copier, *adder, *finishers[1 << DNL_CUTS]; /* a bit for each short cut */
} dnl_scatter;

/* Where a window starts along one loop: in src, and as positions in dst. */
typedef struct dnl_window_start {
    int64_t src, first_tap, sums;
} dnl_window_start;

static inline dnl_window_start dnl_start_of_window(const dnl_scatter *c, int loop, int64_t dst)
{
    dnl_window_start at;
    if (loop < DNL_AXES) {
        const dnl_axis *axis = &c->problem.axis[loop];
        int64_t earliest = dnl_max(dst + axis->pad - (axis->taps - 1) * axis->dilation, 0);
        at.src = dnl_min(dnl_div_up(earliest, axis->stride), axis->out - c->taken[loop]);
        at.first_tap = at.src * axis->stride - axis->pad;
    } else {
        at.src = at.first_tap = dnl_min(dst, c->total[loop] - c->made[loop]);
    }
    at.sums = dnl_min(dst, at.first_tap);
    return at;
}

/* The strides of dst and of the epilogue's operands along a loop, which for groups count `outputs`
 * channels. */
static inline const dnl_dim *dnl_window_dim(const dnl_conv_problem *p, int loop)
{
    return loop < DNL_AXES ? &p->pixel[loop] : loop == DNL_IMAGES ? &p->batch : &p->channel;
}

/* ---- Running --------------------------------------------------------------------------------- */

typedef struct dnl_scatter_job {
    const dnl_scatter *c;
    const dnl_frame *frame;
} dnl_scatter_job;

static void dnl_map_window(const dnl_mapper *mapper, dnl_frame *frame, char *from, char *to)
{
    frame->call.slot[DNL_SLOT_A] = from;
    frame->call.slot[DNL_SLOT_DST] = to;
    dnl_run_mapper(mapper, frame);
}

/* Adds each tap's products to the sums, of which `first` is for the first tap and pixel. */
static void dnl_add_taps(const dnl_scatter *c, dnl_frame *frame, char *products, char *first)
{
    const dnl_conv_problem *p = &c->problem;
    for (int64_t tap = 0; tap < c->taken[DNL_TAPS]; tap++) {
        int64_t rest = tap, offset = 0;
        for (int i = DNL_X; i >= 0; i--)
            offset +=
                dnl_next_digit(&rest, p->axis[i].taps) * p->axis[i].dilation * c->sums.stride[i];
        dnl_map_window(c->adder, frame, products + tap * c->products.stride[DNL_TAPS],
                       first + offset);
        if (!c->product)
            frame->call.slot[DNL_SLOT_B] += 4 * p->groups * p->outputs;
    }
}

static void dnl_scatter_task(void *context, int64_t window, int worker)
{
    const dnl_scatter *c = ((const dnl_scatter_job *)context)->c;
    const dnl_conv_problem *p = &c->problem;
    dnl_frame frame = *((const dnl_scatter_job *)context)->frame;
    char *scratch = frame.scratch + worker * c->worker_bytes, **slot = frame.call.slot;
    char *src = slot[p->route.a], *first_tap = scratch + c->sums.offset, *first_sum = first_tap;

    int64_t start[DNL_WINDOW_LOOPS] = {0};
    int short_cuts = 0;
    for (int i = 0; i < DNL_CUTS; i++) {
        int loop = c->cut[i];
        start[loop] =
            dnl_next_digit(&window, dnl_div_up(c->total[loop], c->made[loop])) * c->made[loop];
        short_cuts |= (start[loop] + c->made[loop] > c->total[loop]) << i;
    }
    for (int loop = 0; loop < DNL_TAPS; loop++) {
        dnl_window_start at = dnl_start_of_window(c, loop, start[loop]);
        if (loop == DNL_CHANNELS)
            slot[p->route.b] += at.src * p->weights_output;
        else
            src += at.src * c->src.stride[loop];
        first_tap += (at.first_tap - at.sums) * c->sums.stride[loop];
        first_sum += (start[loop] - at.sums) * c->sums.stride[loop];
        dnl_move_along(slot, p->route.slots, dnl_window_dim(p, loop),
                       start[loop] * (loop == DNL_GROUPS ? p->outputs : 1));
        if (loop == DNL_GROUPS)
            slot[DNL_SLOT_B] = slot[c->weights_slot] + 4 * at.src * p->outputs;
    }

    char *dst = slot[DNL_SLOT_DST];
    if (c->copier) {
        dnl_map_window(c->copier, &frame, src, scratch + c->copy.offset);
        src = scratch + c->copy.offset;
    }
    if (c->product) {
        slot[p->route.a] = src;
        slot[DNL_SLOT_DST] = src = scratch + c->products.offset;
        frame.scratch = scratch + c->product_scratch;
        c->product->run(c->product->plan, &frame);
    }
    memset(scratch + c->sums.offset, 0, (size_t)c->sums.bytes);
    dnl_add_taps(c, &frame, src, first_tap);
    dnl_map_window(c->finishers[short_cuts], &frame, first_sum, dst);
}

static void dnl_run_scatter(const void *plan, const dnl_frame *frame)
{
    dnl_scatter_job job = {(const dnl_scatter *)plan, frame};
    dnl_spread(frame, job.c->workers, job.c->windows, dnl_scatter_task, &job);
}

#endif
