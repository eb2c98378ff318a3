/* The gradient of a depthwise convolution's weights. As in its forward pass the kernel is a lane
 * program, with channels in the lanes. It takes a piece of a row at a time, and keeps the sums of
 * as many taps in registers as will fit. */
#ifndef DNL_OPS_CONV_GRADIENT_DEPTHWISE_H
#define DNL_OPS_CONV_GRADIENT_DEPTHWISE_H

#include "depthwise.h"
#include "gradient.h"

typedef struct dnl_depthwise_gradient {
    dnl_gradient base;
    int taps_a_call;     /* whole rows of them, or one */
    dnl_mover pieces[2]; /* [the last channels] */
} dnl_depthwise_gradient;

/* Every call sums diff_dst for the bias too, but only the first keeps that. */
static void dnl_add_depthwise_box(const dnl_gradient *g, dnl_conv_block *block, char *sums,
                                  bool first, bool last)
{
    const dnl_depthwise_gradient *d = (const dnl_depthwise_gradient *)g;
    const dnl_conv_patch *patch = &g->base.patch;
    int64_t taps = dnl_conv_taps(&g->base.problem);
    char *unwanted = block->scratch + g->base.scratch_bytes - 4 * patch->channels;
    dnl_call call;
    call.rows = 1;
    (void)last;
    for (int64_t tap = 0; first && tap <= taps; tap++)
        memset(sums + tap * g->step_bytes, 0, (size_t)(4 * patch->channels));
    for (int64_t tap = 0; tap < taps; tap += d->taps_a_call) {
        const char *pixels = block->patch + dnl_patch_offset(&g->terms, tap);
        call.slot[DNL_SLOT_DST] = sums + tap * g->step_bytes;
        call.slot[DNL_SLOT_PARTIAL] = tap == 0 ? sums + taps * g->step_bytes : unwanted;
        for (int64_t row = 0; row < block->box.rows; row++) {
            call.slot[DNL_SLOT_A] = (char *)pixels + row * patch->output[DNL_Y];
            call.slot[DNL_SLOT_B] = block->slot[DNL_SLOT_DST] + row * g->diff_row;
            dnl_run_in_pieces(&d->pieces[block->box.groups < patch->groups], &call,
                              block->box.width);
        }
    }
}

DNL_COLD static void dnl_plan_depthwise_gradient(const dnl_setup *s, const dnl_conv_problem *p,
                                                 dnl_depthwise_gradient *d)
{
    dnl_gradient *g = &d->base;
    dnl_convolver *c = &g->base;
    dnl_conv_patch *patch = &c->patch;
    int64_t lanes = s->backend->lanes, taps = dnl_conv_taps(p), row = p->axis[DNL_X].taps;
    DNL_CLEAR(*d);
    c->problem = *p;
    c->name = "depthwise";
    g->blocks_a_task = c->outputs = c->tile.mr = 1;
    c->tile.nr = (int)lanes;
    g->add_box = dnl_add_depthwise_box;
    patch->type = DNL_F32;
    patch->groups = dnl_even_block(p->groups, 8 * lanes, lanes);
    patch->channels = dnl_round_up(patch->groups, lanes);
    dnl_size_patch(s->backend->cpu, p, DNL_GRADIENT_WIDTH, 1, patch);
    g->terms = dnl_order_terms(patch, p, p->inputs);
    c->cycles = dnl_box_count(patch, p) *
                (double)(patch->rows * patch->width * (taps + 6) * patch->channels) / (double)lanes;

    /* Beside the sums there are the bias's, an input, and a row's worth of diff_dst. */
    int64_t room = dnl_min(s->backend->live_values - 2 - row, DNL_MAX_ROW_TAPS);
    d->taps_a_call =
        g->terms.packed[DNL_X] != 1 || row > room ? 1 : (int)(taps <= room ? taps : row);

    dnl_lay_out_gradient(
        s, g, dnl_round_up(p->groups, patch->groups) + patch->channels - patch->groups, 1);
    g->group_bytes = 4;
    g->diff_in_place =
        p->channel.stride[DNL_SLOT_DST] == dnl_type_size(p->dst_type) && !dnl_is_fp8(p->dst_type);
    if (g->diff_in_place) {
        g->diff_pixel = p->pixel[DNL_X].stride[DNL_SLOT_DST];
        g->diff_row = p->pixel[DNL_Y].stride[DNL_SLOT_DST];
        c->scratch_bytes = 0;
    }
    c->scratch_bytes += 4 * patch->channels;
}

/* Goes through the inputs from left to right. Neighbouring pixels share those that they have in
 * common, if the taps lie side by side. */
DNL_COLD static void dnl_write_gradient_piece(dnl_program *p, const dnl_depthwise_gradient *d,
                                              dnl_type type, int64_t width)
{
    const dnl_gradient *g = &d->base;
    const dnl_conv_patch *patch = &g->base.patch;
    int taps = d->taps_a_call, row = (int)dnl_min(taps, g->base.problem.axis[DNL_X].taps);
    bool shares = patch->tap[DNL_X] == patch->element[DNL_X] && !patch->folded[DNL_X];
    int64_t stride = shares ? dnl_min(g->base.problem.axis[DNL_X].stride, row) : row;
    dnl_series weights = {DNL_SLOT_DST, 0, g->step_bytes}, bias = {DNL_SLOT_PARTIAL, 0, 0};
    dnl_value sums[DNL_MAX_ROW_TAPS], diffs[DNL_MAX_ROW_TAPS], total = dnl_load_item(p, bias, 0);
    for (int tap = 0; tap < taps; tap++)
        sums[tap] = dnl_load_item(p, weights, tap);

    for (int64_t column = 0; column < (width - 1) * stride + row; column++) {
        int64_t newest = dnl_min(column / stride, width - 1);
        if (column == newest * stride) {
            dnl_place place = {DNL_SLOT_B, type, newest * g->diff_pixel};
            diffs[newest % row] = dnl_lane_widen(p, type, dnl_lane_load(p, place));
            total = dnl_lane_add(p, total, diffs[newest % row]);
        }
        for (int first = 0; first < taps; first += row) {
            dnl_series inputs = {DNL_SLOT_A,
                                 newest * patch->output[DNL_X] + dnl_patch_offset(&g->terms, first),
                                 patch->tap[DNL_X]};
            dnl_value input = dnl_load_item(p, inputs, (int)(column - newest * stride));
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
    enum { WIDEST = 32 };
    const dnl_gradient *g = &d->base;
    const dnl_conv_problem *p = &g->base.problem;
    const dnl_conv_patch *patch = &g->base.patch;
    dnl_type type = g->diff_in_place ? p->dst_type : DNL_F32;
    int64_t widest = dnl_min(WIDEST, DNL_MAX_STEPS / 2 / (d->taps_a_call + 3));
    int64_t piece = dnl_even_block(patch->width, widest, 1);
    dnl_mover *pieces = d->pieces;
    pieces->widths = dnl_block_widths(patch->width, piece, p->dynamic_width);
    dnl_expect_width(&pieces->widths, p->axis[DNL_X].out % patch->width % piece);
    pieces->slots = DNL_SLOT_PARTIAL;
    pieces->cols = dnl_copy_dim(0, patch->output[DNL_X], 0);
    pieces->cols.stride[DNL_SLOT_B] = g->diff_pixel;
    pieces[1] = pieces[0];

    for (int i = 0; i < pieces->widths.count; i++) {
        dnl_program program = dnl_new_program(s);
        dnl_write_gradient_piece(&program, d, type, pieces->widths.width[i]);
        dnl_dim row = dnl_copy_dim(1, 0, 0), channels = dnl_copy_dim(patch->groups, 4, 4);
        channels.stride[DNL_SLOT_B] = dnl_type_size(type);
        channels.stride[DNL_SLOT_PARTIAL] = 4;
        dnl_kernel_desc desc;
        dnl_describe_kernel(&desc, DNL_METHOD_MAP, &row, &channels, &program);
        desc.row_counts = DNL_ROWS_EXACT;
        desc.layout[DNL_SLOT_A].padded = desc.layout[DNL_SLOT_DST].padded =
            desc.layout[DNL_SLOT_PARTIAL].padded = true;
        s->backend->build(s->backend, &desc, &pieces[0].kernels[i]);
        desc.cols = p->groups % patch->groups;
        if (desc.cols > 0)
            s->backend->build(s->backend, &desc, &pieces[1].kernels[i]);
    }
}

#endif
