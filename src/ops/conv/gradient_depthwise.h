/* The gradient of a depthwise convolution's weights. As in its forward pass the kernel is a lane
 * program, with channels in the lanes. It takes a piece of a row at a time, and keeps the sums of
 * as many taps in registers as will fit.
 *
 * Groups of a few channels are taken likewise, one input and one output at a time.
 *
 * A channels-last src is read in place. The pieces at the ends of a row then have kernels of their
 * own, and each row of taps has a slot, which may point at a row of zeros instead. */
#ifndef DNL_OPS_CONV_GRADIENT_DEPTHWISE_H
#define DNL_OPS_CONV_GRADIENT_DEPTHWISE_H

#include "depthwise_plan.h"
#include "gradient_build.h"

/* A row is cut into equal pieces, but for the last. With a dynamic width that is a single pixel,
 * and is repeated. */
enum { DNL_FIRST_PIECE, DNL_INNER_PIECE, DNL_LAST_PIECE, DNL_PIECE_KINDS };

typedef struct dnl_depthwise_gradient {
    dnl_gradient base;
    int taps_a_call, taps_a_row; /* a call takes whole rows of them, or just one */
    int64_t piece, last_piece;   /* widths */
    const char *zeros;
    dnl_kernel kernels[DNL_PIECE_KINDS][2]; /* [the last channels] */
} dnl_depthwise_gradient;

/* Adds one row of a box. The call has a slot for each row of taps, and those in `blank` stay. */
static void dnl_add_pieces(const dnl_depthwise_gradient *d, const dnl_box *box, int slots,
                           unsigned blank, dnl_call *call)
{
    const dnl_convolver *c = &d->base.base;
    int64_t end = box->x + box->width;
    int64_t inner_end = c->problem.dynamic_width ? end : c->problem.axis[DNL_X].out - d->last_piece;
    for (int64_t x = box->x; x < end;) {
        int kind = x + d->piece > inner_end         ? DNL_LAST_PIECE
                   : x == 0 && d->base.src_in_place ? DNL_FIRST_PIECE
                                                    : DNL_INNER_PIECE;
        int64_t width = kind == DNL_LAST_PIECE ? d->last_piece : d->piece;
        dnl_call_kernel(&d->kernels[kind][box->groups < c->patch.groups], call);
        x += width;
        width = x < end ? width : 0;
        call->slot[DNL_SLOT_B] += width * d->base.diff_pixel;
        for (int i = 0; i < slots; i++)
            call->slot[DNL_SLOT_FREE + i] += blank >> i & 1 ? 0 : width * c->patch.output[DNL_X];
    }
}

/* Every call sums diff_dst for the bias too, but only the first keeps that. */
static void dnl_add_depthwise_box(const dnl_gradient *g, const dnl_gradient_block *block)
{
    const dnl_depthwise_gradient *d = (const dnl_depthwise_gradient *)g;
    const dnl_conv_patch *patch = &g->base.patch;
    const dnl_axis *y = &g->base.problem.axis[DNL_Y], *x = &g->base.problem.axis[DNL_X];
    int64_t taps = dnl_conv_taps(&g->base.problem), pad = g->src_in_place ? y->pad : 0;
    int slots = d->taps_a_call / d->taps_a_row;
    char *unwanted = block->scratch + g->base.scratch_bytes - 4 * patch->channels;
    dnl_call call;
    call.rows = 1;
    for (int64_t tap = 0; block->first && tap <= taps; tap++)
        memset(block->sums + tap * g->term_bytes, 0, (size_t)(4 * patch->channels));
    for (int64_t tap = 0; tap < taps; tap += d->taps_a_call) {
        int64_t offsets[DNL_MAX_ROW_TAPS], tops[DNL_MAX_ROW_TAPS];
        for (int i = 0; i < slots; i++) {
            int64_t first = tap + (int64_t)i * d->taps_a_row;
            offsets[i] = dnl_term_offset(g, first) - pad * y->src_stride;
            tops[i] = first / x->taps % y->taps * y->dilation - pad;
        }
        call.slot[DNL_SLOT_DST] = block->sums + tap * g->term_bytes;
        call.slot[DNL_SLOT_PARTIAL] = tap == 0 ? block->sums + g->bias_offset : unwanted;
        for (int64_t plane = 0, row = 0; plane < block->box.planes;) {
            unsigned blank = 0;
            for (int i = 0; i < slots; i++) {
                int64_t at = tops[i] + (block->box.y + row) * y->stride;
                bool outside = g->src_in_place && (at < 0 || at >= y->in);
                blank |= (unsigned)outside << i;
                call.slot[DNL_SLOT_FREE + i] =
                    (char *)(outside ? d->zeros
                                     : block->patch + (offsets[i] + plane * patch->plane +
                                                       row * patch->output[DNL_Y]));
            }
            call.slot[DNL_SLOT_B] = (char *)block->diff + plane * g->diff_plane + row * g->diff_row;
            dnl_add_pieces(d, &block->box, slots, blank, &call);
            row = row + 1 < block->box.rows ? row + 1 : 0;
            plane += row == 0;
        }
    }
}

/* The bytes of src that a piece spans. */
DNL_COLD static double dnl_piece_span(const dnl_depthwise_gradient *d)
{
    const dnl_axis *x = &d->base.base.problem.axis[DNL_X];
    return (double)(dnl_patch_extent(x, false, d->piece) + x->pad) * (double)x->src_stride +
           (double)(4 * d->base.base.patch.channels);
}

/* Only the pieces at the ends of a row may meet padding, the row of zeros must be short, and no row
 * may lie so far outside the image that its offset overflows. */
DNL_COLD static bool dnl_gradient_reads_in_place(const dnl_cpu *cpu,
                                                 const dnl_depthwise_gradient *d)
{
    const dnl_conv_problem *p = &d->base.source;
    const dnl_axis *y = &p->axis[DNL_Y], *x = &p->axis[DNL_X];
    int64_t inner = x->out - d->last_piece;
    return p->src_channel == dnl_type_size(p->src_type) && !dnl_is_fp8(p->src_type) &&
           !p->dynamic_width && d->taps_a_row == x->taps && x->src_stride > 0 && x->in > 0 &&
           dnl_patch_extent(y, false, y->out) <= 4 * y->in &&
           dnl_meets_no_padding(&p->axis[DNL_Z]) &&
           (inner == 0 || (x->pad <= d->piece * x->stride &&
                           dnl_patch_extent(x, false, inner) - x->pad <= x->in)) &&
           dnl_piece_span(d) <= (double)cpu->l2_bytes / 2;
}

DNL_COLD static void dnl_plan_depthwise_gradient(const dnl_setup *s, const dnl_conv_problem *whole,
                                                 dnl_depthwise_gradient *d)
{
    enum { WIDEST_PIECE = 32, LARGE_PLANE = 128, TALLEST = 32 };

    dnl_gradient *g = &d->base;
    dnl_convolver *c = &g->base;
    dnl_conv_patch *patch = &c->patch;
    DNL_CLEAR(*d);
    dnl_start_gradient(g, whole);
    g->source.inputs = g->inputs = 1;
    g->source.src_channel *= whole->inputs;
    const dnl_conv_problem *p = &g->source;
    const dnl_axis *x = &p->axis[DNL_X];
    int64_t lanes = s->backend->lanes, taps = dnl_conv_taps(p), row = x->taps;
    c->name = "depthwise";
    g->blocks_a_task = p->outputs;
    c->outputs = c->tile.mr = 1;
    c->tile.nr = (int)lanes;
    g->add_box = dnl_add_depthwise_box;
    patch->type = DNL_F32;
    /* From memory, whole pixels and short pieces read a channels-last image most nearly in order.
     */
    bool channels_last = p->src_channel == dnl_type_size(p->src_type),
         streams = channels_last && dnl_waits_for_memory(p, (int)lanes);
    int64_t vectors = streams                                                    ? 32
                      : channels_last || p->axis[DNL_Y].in * x->in < LARGE_PLANE ? 8
                                                                                 : 4;
    patch->groups = dnl_even_block(p->groups, vectors * lanes, lanes);
    patch->channels = dnl_round_up(patch->groups, lanes);
    dnl_size_patch(s->backend->cpu, p, DNL_GRADIENT_WIDTH, 1, patch);
    g->terms = dnl_order_terms(patch, p, p->inputs);

    /* Beside the sums there are the bias's, an input, and a row's worth of diff_dst. */
    int64_t room = dnl_min(s->backend->live_values - 2 - row, DNL_MAX_ROW_TAPS);
    d->taps_a_row = g->terms.packed[DNL_X] != 1 || row > room ? 1 : (int)row;
    d->taps_a_call = d->taps_a_row == row && taps <= room ? (int)taps : d->taps_a_row;
    int64_t steps = d->taps_a_call * (p->src_type == DNL_F32 ? 2 : 4) + 6;
    d->piece = dnl_even_block(
        patch->width, dnl_min(streams ? WIDEST_PIECE / 4 : WIDEST_PIECE, DNL_MAX_STEPS / steps - 2),
        1);
    d->last_piece = p->dynamic_width ? 1 : (x->out - 1) % d->piece + 1;
    patch->width = dnl_min(dnl_round_up(patch->width, d->piece), x->out);
    dnl_lay_out_patch(patch, p, 1);
    bool in_place = dnl_gradient_reads_in_place(s->backend->cpu, d);
    if (in_place) {
        patch->rows = dnl_even_block(p->axis[DNL_Y].out, TALLEST, 1);
        dnl_stack_planes(s->backend->cpu, p, patch);
        dnl_read_src_in_place(g);
    }
    g->terms = dnl_order_terms(patch, p, 1);
    dnl_separate_taps(g);
    g->diff_in_place = p->channel.stride[DNL_SLOT_DST] == dnl_type_size(p->dst_type) &&
                       p->outputs == 1 && !dnl_is_fp8(p->dst_type);
    dnl_lay_out_gradient(
        s, g, dnl_round_up(p->groups, patch->groups) + patch->channels - patch->groups, 1);
    c->scratch_bytes += 4 * patch->channels;

    /* The sums are [input][output][tap, and one more for the bias][group]. */
    g->term_bytes = g->split_bytes - g->bias_offset;
    g->bias_offset = taps * g->term_bytes;
    g->output_bytes = g->bias_offset + g->term_bytes;
    g->step_bytes = p->outputs * g->output_bytes;
    g->split_bytes = whole->inputs * g->step_bytes;
    g->group_bytes = 4;
    g->cycles_a_split *= (double)(whole->inputs * p->outputs);

    double box = (double)(patch->rows * patch->width * patch->channels) / (double)lanes;
    const double tap = 0.7, pixel = 6; /* cycles for each vector */
    double output = box * (tap * (double)taps + pixel) + dnl_diff_cycles(s->backend, g);
    c->cycles =
        dnl_box_count(patch, p) * (double)whole->inputs *
        ((double)p->outputs * output + (in_place ? 0 : dnl_patch_cycles(s->backend, patch, p)));
}

/* Goes through the inputs of the pixels from `start` on, from left to right. Neighbouring pixels
 * share those that they have in common, if the taps lie side by side. */
DNL_COLD static void dnl_write_gradient_piece(dnl_program *p, const dnl_depthwise_gradient *d,
                                              const dnl_type types[2], int64_t start, int64_t width)
{
    const dnl_gradient *g = &d->base;
    const dnl_conv_patch *patch = &g->base.patch;
    const dnl_axis *axis = &g->base.problem.axis[DNL_X];
    int taps = d->taps_a_call, row = d->taps_a_row;
    bool shares = patch->tap[DNL_X] == patch->element[DNL_X] && !patch->folded[DNL_X];
    int64_t stride = shares ? dnl_min(axis->stride, row) : row,
            pad = g->src_in_place ? axis->pad : 0;
    dnl_series weights = {DNL_SLOT_DST, 0, g->term_bytes}, bias = {DNL_SLOT_PARTIAL, 0, 0};
    dnl_value sums[DNL_MAX_ROW_TAPS], diffs[DNL_MAX_ROW_TAPS], total = dnl_load_item(p, bias, 0);
    for (int tap = 0; tap < taps; tap++)
        sums[tap] = dnl_load_item(p, weights, tap);

    for (int64_t column = 0; column < (width - 1) * stride + row; column++) {
        int64_t newest = dnl_min(column / stride, width - 1), tap = column - newest * stride;
        if (tap == 0) {
            dnl_place place = {DNL_SLOT_B, types[1], newest * g->diff_pixel};
            diffs[newest % row] = dnl_lane_widen(p, types[1], dnl_lane_load(p, place));
            total = dnl_lane_add(p, total, diffs[newest % row]);
        }
        int64_t at = (start + newest) * axis->stride + tap * axis->dilation - pad;
        for (int first = 0; first < taps; first += row) {
            dnl_place place = {DNL_SLOT_FREE + first / row, types[0],
                               newest * patch->output[DNL_X] + tap * patch->tap[DNL_X] -
                                   pad * axis->src_stride};
            dnl_value input = g->src_in_place && (at < 0 || at >= axis->in)
                                  ? dnl_lane_float(p, 0)
                                  : dnl_lane_widen(p, types[0], dnl_lane_load(p, place));
            for (int64_t x = newest; x >= 0 && column - x * stride < row; x--) {
                dnl_value *sum = &sums[first + column - x * stride];
                *sum = dnl_lane_fma(p, diffs[x % row], input, *sum);
            }
        }
    }
    dnl_store_item(p, bias, 0, total);
    for (int tap = 0; tap < taps; tap++)
        dnl_store_item(p, weights, tap, sums[tap]);
}

DNL_COLD static void dnl_build_depthwise_gradient(dnl_setup *s, dnl_depthwise_gradient *d)
{
    const dnl_gradient *g = &d->base;
    const dnl_conv_problem *p = &g->base.problem;
    const dnl_axis *x = &p->axis[DNL_X];
    const dnl_type types[] = {g->src_in_place ? p->src_type : DNL_F32,
                              g->diff_in_place ? p->dst_type : DNL_F32};
    if (g->src_in_place && !dnl_meets_no_padding(&p->axis[DNL_Y])) {
        const char *zeros = (const char *)dnl_keep(s, (size_t)dnl_piece_span(d));
        d->zeros = zeros ? zeros + x->pad * x->src_stride : NULL;
    }
    dnl_dim row = dnl_copy_dim(1, 0, 0), channels = dnl_copy_dim(g->base.patch.groups, 0, 4);
    channels.stride[DNL_SLOT_B] = dnl_type_size(types[1]);
    channels.stride[DNL_SLOT_PARTIAL] = 4;
    int64_t last = x->out - d->last_piece, first_inner = g->src_in_place ? d->piece : 0;
    for (int kind = 0; kind < DNL_PIECE_KINDS; kind++) {
        int64_t start = kind == DNL_LAST_PIECE ? last : kind == DNL_INNER_PIECE ? first_inner : 0;
        if (kind == DNL_FIRST_PIECE ? !g->src_in_place || last == 0
                                    : kind == DNL_INNER_PIECE && start >= last && !p->dynamic_width)
            continue;
        dnl_program program = dnl_new_program(s);
        dnl_write_gradient_piece(&program, d, types, start,
                                 kind == DNL_LAST_PIECE ? d->last_piece : d->piece);
        dnl_kernel_desc desc;
        dnl_describe_kernel(&desc, DNL_METHOD_MAP, &row, &channels, &program);
        desc.row_counts = DNL_ROWS_EXACT;
        desc.layout[DNL_SLOT_DST].padded = desc.layout[DNL_SLOT_PARTIAL].padded = true;
        for (int slot = DNL_SLOT_FREE; slot < DNL_MAX_SLOTS; slot++) {
            desc.layout[slot].col = dnl_type_size(types[0]);
            desc.layout[slot].padded = !g->src_in_place;
        }
        dnl_build_full_and_last(s, &desc, p->groups, d->kernels[kind]);
    }
}

#endif
