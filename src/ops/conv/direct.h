/* Direct convolution with output channels in the lanes: each row of a box is one BRGEMM, whose rows
 * are the pixels and whose terms are the taps. It takes every type and every geometry.
 *
 * Rows too short to fill a register tile go into a seamless patch, so that a whole box is one
 * BRGEMM. Weights too deep for L2 are taken a few terms at a time, for all the box's rows. */
#ifndef DNL_OPS_CONV_DIRECT_H
#define DNL_OPS_CONV_DIRECT_H

#include "forward_plan.h"
#include "trim.h"
#include "weights.h"

/* The kernels for a call with so many pixels, or with any number if that is 0. */
typedef struct dnl_direct_kernels {
    int64_t pixels;
    dnl_kernel kernels[2]; /* [the last channels] */
} dnl_direct_kernels;

typedef struct dnl_direct {
    dnl_convolver base;
    dnl_method method;
    dnl_terms terms;
    const dnl_pair *pairs;
    dnl_weight_panels panels;
    int64_t terms_a_call;
    int64_t sums_pixel; /* 0 if the kernels write dst themselves */
    int64_t sums_row;   /* 0 if each row is finished before the next is begun */
    bool far_weights;
    /* A call makes a piece of a box: a row, a plane or all of it. */
    int outermost;                   /* the piece's outermost axis, where Z stands for the planes */
    int64_t patch_piece, sums_piece; /* bytes to the next */

    bool by_taps;               /* that axis is trimmed, so each of its taps has calls of its own */
    int64_t terms_a_tap;        /* or all the terms, if it is not */
    int trimmed_axis;           /* one further out that may be trimmed */
    int64_t terms_an_outer_tap; /* 0 if it is not */
    bool checks_weights;        /* trimming depends on their being finite */

    dnl_direct_kernels *sizes; /* they end with one of no pixels */
    dnl_kernel summing[2];     /* [the last panel]: a row of ones, or of zeros, times the weights */
} dnl_direct;

/* The weights that come after a block's terms up to `term`. */
static dnl_region dnl_weights_ahead(const dnl_direct *d, const dnl_conv_block *block, int64_t term)
{
    const dnl_convolver *c = &d->base;
    int64_t per_output = d->panels.panel_bytes / c->tile.nr, next = block->output;
    if (term >= d->terms.count) {
        term = 0;
        next = next + c->outputs < c->problem.outputs ? next + c->outputs : 0;
    }
    dnl_region ahead = {block->weights + next * per_output + term * d->panels.term_bytes,
                        dnl_min(d->terms_a_call, d->terms.count - term) * d->panels.term_bytes,
                        d->panels.panel_bytes,
                        dnl_div_up(dnl_min(c->outputs, c->problem.outputs - next), c->tile.nr)};
    return ahead;
}

static inline dnl_direct_kernels *dnl_kernels_for(const dnl_direct *d, int64_t pixels)
{
    dnl_direct_kernels *size = d->sizes;
    while (size->pixels != pixels && size->pixels != 0)
        size++;
    return size;
}

/* Makes the sums of one piece, from its pixel `first` on. The call has the pixels and the terms. */
static inline void dnl_multiply_piece(const dnl_direct *d, const dnl_conv_block *block,
                                      int64_t piece, int64_t first, dnl_region *ahead,
                                      dnl_call *call)
{
    const dnl_convolver *c = &d->base;
    const dnl_conv_problem *p = &c->problem;
    const dnl_conv_patch *patch = &c->patch;
    const dnl_kernel *kernel =
        &dnl_kernels_for(d, call->rows)->kernels[block->outputs < c->outputs];
    const char *pixels = block->patch + piece * d->patch_piece + first * patch->output[DNL_X];
    for (int64_t group = 0; group < block->box.groups; group++) {
        dnl_look_ahead_from_row(block, piece, group, ahead);
        call->slot[DNL_SLOT_A] = (char *)pixels + group * p->inputs * patch->channel;
        call->slot[DNL_SLOT_B] =
            (char *)block->weights +
            d->panels.panel_bytes * (group * d->panels.panels + block->output / c->tile.nr);
        if (d->sums_pixel)
            call->slot[DNL_SLOT_DST] = call->slot[DNL_SLOT_PARTIAL] =
                block->scratch + piece * d->sums_piece + first * d->sums_pixel +
                4 * group * p->outputs;
        else
            dnl_aim_at_output(c, block, piece, group * p->outputs, call);
        dnl_call_kernel(kernel, call);
    }
}

/* Narrows a piece's call, whose terms start at `term`, to the products that are not with padding.
 * Returns its first pixel. */
static int64_t dnl_trim_call(const dnl_direct *d, const dnl_box *box, int64_t piece, int64_t term,
                             dnl_call *call)
{
    const dnl_axis *axis = d->base.problem.axis;
    int64_t tap = term / d->terms_a_tap;
    if (d->terms_an_outer_tap) {
        int64_t plane = d->outermost == DNL_X ? piece / box->rows : piece;
        int64_t output = d->trimmed_axis == DNL_Y ? box->y + piece % box->rows
                                                  : box->z + (axis[DNL_Z].out > 1 ? plane : 0);
        dnl_reach taps = dnl_taps_of_output(&axis[d->trimmed_axis], output);
        int64_t start = tap * d->terms_a_tap, end = term + call->count;
        int64_t first = dnl_min(dnl_max(term, start + taps.first * d->terms_an_outer_tap), end);
        call->count = dnl_max(dnl_min(end, start + taps.end * d->terms_an_outer_tap) - first, 0);
        call->pairs = d->pairs + first;
    }
    if (!d->by_taps)
        return 0;
    const int64_t starts[] = {box->z, box->y, box->x},
                  counts[] = {box->planes, box->rows, box->width};
    int64_t pixels = call->rows / counts[d->outermost];
    dnl_reach outputs =
        dnl_outputs_of_tap(&axis[d->outermost], tap, starts[d->outermost], counts[d->outermost]);
    call->rows = call->count ? (outputs.end - outputs.first) * pixels : 0;
    return outputs.first * pixels;
}

/* Where src has the first tap of a box's first output. */
static inline const char *dnl_first_window(const dnl_conv_block *block)
{
    const dnl_axis *axis = block->patches->problem->axis;
    const int64_t starts[] = {block->box.z, block->box.y, block->box.x};
    const char *window = dnl_image_of_box(block->patches, &block->box);
    for (int i = 0; i < DNL_AXES; i++)
        window += (starts[i] * axis[i].stride - axis[i].pad) * axis[i].src_stride;
    return window;
}

static void dnl_compute_direct(const dnl_convolver *c, dnl_conv_block *block)
{
    const dnl_direct *d = (const dnl_direct *)c;
    const dnl_box *box = &block->box;
    int64_t rows = box->planes * box->rows, term = 0;
    int64_t piece_rows = d->outermost == DNL_X ? 1 : d->outermost == DNL_Y ? box->rows : rows;
    int64_t pieces = d->outermost == DNL_X ? rows : d->outermost == DNL_Y ? box->planes : 1;
    bool trims = (d->by_taps || d->terms_an_outer_tap) &&
                 (!d->checks_weights || block->weights[c->prepared_bytes - 1]);
    block->patch = block->patch ? block->patch : dnl_first_window(block);
    if (d->by_taps)
        memset(block->scratch, 0, (size_t)(rows * d->sums_row));
    dnl_region ahead[DNL_MOST_REGIONS];
    dnl_call call;
    call.ahead = ahead;
    block->weights += box->group * d->panels.panels * d->panels.panel_bytes;
    do {
        int64_t count =
            dnl_min(d->terms_a_call, d->terms_a_tap - (d->by_taps ? term % d->terms_a_tap : term));
        call.partials = term > 0 || d->by_taps;
        for (int64_t piece = 0; piece < pieces; piece++) {
            call.rows = box->width * piece_rows;
            call.count = count;
            call.pairs = d->pairs + term;
            int64_t first = trims ? dnl_trim_call(d, box, piece, term, &call) : 0;
            if (d->far_weights)
                ahead[0] = dnl_parts_of_region(dnl_weights_ahead(d, block, term + count), piece,
                                               piece + 1, pieces);
            if (call.rows > 0)
                dnl_multiply_piece(d, block, piece, first, ahead + d->far_weights, &call);
            if (d->sums_pixel && !d->sums_row)
                dnl_finish_rows(c, block, piece, 1, block->scratch, 0);
        }
        term += count;
    } while (term < d->terms.count);

    for (int64_t plane = 0; d->sums_row && plane < box->planes; plane++) {
        if (plane > 0)
            dnl_next_plane(c, block);
        dnl_finish_rows(c, block, 0, box->rows, block->scratch + plane * box->rows * d->sums_row,
                        d->sums_row);
    }
}

static void dnl_prepare_direct(const dnl_convolver *c, const char *weights, char *prepared,
                               int64_t panel)
{
    static const int16_t wide_ones[] = {1, 1};
    static const uint8_t ones[] = {1, 1, 1, 1};
    static const float zero = 0;
    const dnl_direct *d = (const dnl_direct *)c;
    dnl_call call;
    call.slot[DNL_SLOT_B] =
        dnl_pack_weight_panel(&d->panels, &c->problem, weights, prepared, panel);
    if (!c->sums_slot && !d->checks_weights)
        return;
    int64_t first = panel % d->panels.panels * c->tile.nr;
    call.rows = 1;
    call.slot[DNL_SLOT_A] = d->checks_weights             ? (char *)&zero
                            : c->tile.format.a == DNL_S16 ? (char *)wide_ones
                                                          : (char *)ones;
    call.slot[DNL_SLOT_DST] =
        prepared + c->sums_offset + 4 * (panel / d->panels.panels * c->problem.outputs + first);
    dnl_call_kernel(&d->summing[c->problem.outputs - first < c->tile.nr], &call);
}

/* The weights are finite if their products with zeros add up to zeros. The last byte says so. */
static void dnl_conclude_direct(const dnl_convolver *c, char *prepared)
{
    const uint32_t *sums = (const uint32_t *)(void *)(prepared + c->sums_offset);
    uint32_t bits = 0;
    for (int64_t i = 0; i < c->problem.groups * c->problem.outputs; i++)
        bits |= sums[i];
    prepared[c->prepared_bytes - 1] = (char)((bits & ~DNL_F32_SIGN) == 0);
}

#endif
