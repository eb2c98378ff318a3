/* Direct convolution with pixels in the lanes, for too few output channels to fill them. The
 * weights are A, a row for each output channel, and the rows of a planar patch are B.
 *
 * With very few outputs, each load of B feeds too few multiplies. Then each tap along a row gets
 * rows of A of its own, and the sums of those are added up afterwards, each moved by its tap. */
#ifndef DNL_OPS_CONV_THIN_H
#define DNL_OPS_CONV_THIN_H

#include "direct_plan.h"

typedef struct dnl_thin {
    dnl_convolver base;
    dnl_terms terms;
    const dnl_pair *pairs;
    const dnl_mapper *copy;
    int64_t parts;                    /* rows of A for each output: 1, or the taps along a row */
    int64_t row_bytes;                /* of A */
    int64_t sums_channel;             /* 0 if the kernels write dst themselves */
    dnl_kernel kernels[2], adders[2]; /* [the last columns of the image] */
} dnl_thin;

/* Leaves each output's total in place of its first part. */
static inline void dnl_add_parts(const dnl_thin *t, const dnl_conv_block *block)
{
    dnl_call call;
    call.rows = block->box.groups * block->outputs;
    call.slot[DNL_SLOT_DST] = block->scratch;
    dnl_call_kernel(&t->adders[block->box.width < t->base.patch.width], &call);
}

static void dnl_compute_thin(const dnl_convolver *c, dnl_conv_block *block)
{
    const dnl_thin *t = (const dnl_thin *)c;
    const dnl_conv_problem *p = &c->problem;
    const dnl_box *box = &block->box;
    dnl_region ahead[DNL_MOST_REGIONS];
    dnl_call call;
    call.rows = p->outputs * t->parts;
    call.count = t->terms.count;
    call.pairs = t->pairs;
    call.ahead = ahead;
    for (int64_t row = 0; row < box->rows; row++) {
        for (int64_t group = 0; group < box->groups; group++) {
            char *pixels = (char *)block->patch + row * c->patch.output[DNL_Y] +
                           group * p->inputs * c->patch.channel;
            call.slot[DNL_SLOT_A] =
                (char *)block->weights + (box->group + group) * call.rows * t->row_bytes;
            call.slot[DNL_SLOT_B] = pixels;
            if (t->sums_channel)
                call.slot[DNL_SLOT_DST] = block->scratch + group * p->outputs * t->sums_channel;
            else
                dnl_aim_at_output(c, block, row, group * p->outputs, &call);
            dnl_look_ahead_from_row(block, row, group, ahead);
            if (!p->dynamic_width)
                dnl_call_kernel(&t->kernels[box->width < c->patch.width], &call);
            /* A width that varies goes into the sums a whole tile at a time. */
            for (int64_t x = 0; p->dynamic_width && x < box->width; x += c->tile.nr) {
                dnl_call_kernel(&t->kernels[x > 0 && c->patch.width - x < c->tile.nr], &call);
                call.slot[DNL_SLOT_B] += 4 * (int64_t)c->tile.nr;
                call.slot[DNL_SLOT_DST] += 4 * (int64_t)c->tile.nr;
                ahead[0].rows = 0;
            }
        }
        if (t->parts > 1)
            dnl_add_parts(t, block);
        if (t->sums_channel)
            dnl_finish_rows(c, block, row, 1, block->scratch, 0);
    }
}

static void dnl_prepare_thin(const dnl_convolver *c, const char *weights, char *prepared,
                             int64_t part)
{
    (void)part;
    dnl_copy_weights(((const dnl_thin *)c)->copy, weights, prepared);
}

/* Plans the product for so many parts, once the patch is known. */
DNL_COLD static void dnl_price_thin(const dnl_setup *s, dnl_thin *t, int64_t parts)
{
    const double call = 45,
                 misaligned = 1.15; /* most taps straddle two cache lines with each load */

    dnl_convolver *c = &t->base;
    const dnl_conv_patch *patch = &c->patch;
    dnl_conv_problem p = c->problem;
    const dnl_axis *x = &p.axis[DNL_X];
    int64_t width = patch->width + (parts - 1) * x->dilation;
    t->parts = parts;
    p.axis[DNL_X].taps /= parts;
    t->terms = dnl_order_terms(patch, &p, p.inputs);

    /* It is asked about one row of the kernel, since that much of B is used from L1. */
    int64_t depth = p.inputs * dnl_conv_taps(&p);
    dnl_product product = dnl_product_of(DNL_METHOD_BROADCAST, DNL_F32, DNL_F32, p.outputs * parts,
                                         width, dnl_min(depth, 16));
    DNL_CLEAR(c->tile);
    s->backend->tile(s->backend, &product, &c->tile);
    bool writes_dst = p.pixel[DNL_X].stride[DNL_SLOT_DST] == dnl_type_size(p.dst_type) &&
                      !p.dynamic_width && parts == 1;
    t->sums_channel = writes_dst ? 0 : parts * dnl_odd_lines(4 * width);

    double boxes = dnl_box_count(patch, &p), rows = boxes * (double)(patch->rows * patch->groups);
    double added =
        parts > 1 ? call + (double)(product.m * dnl_div_up(width, s->backend->lanes)) : 0;
    c->cycles = rows * (c->tile.cycles * (double)depth / (double)product.k *
                            (x->taps > 1 ? misaligned : 1) +
                        call + added) +
                boxes * (dnl_cycles_a_box + dnl_patch_cycles(s->backend, patch, &c->problem)) +
                (writes_dst ? 0 : dnl_finishing_cycles(s, c, 4, t->sums_channel));
}

DNL_COLD static bool dnl_plan_thin(const dnl_setup *s, const dnl_conv_problem *p, dnl_thin *t)
{
    enum { WIDEST = 512, MOST_PARTS = 32, FEW_OUTPUTS = 3 };
    int lanes = s->backend->lanes;
    int64_t depth = p->inputs * dnl_conv_taps(p), taps = p->axis[DNL_X].taps;
    if (dnl_is_integer(p->src_type) || depth == 0 ||
        4 * depth * p->outputs > s->backend->cpu->l2_bytes / 4)
        return false;
    DNL_CLEAR(*t);
    dnl_convolver *c = &t->base;
    dnl_conv_patch *patch = &c->patch;
    c->problem = *p;
    c->outputs = p->outputs;
    patch->type = DNL_F32;
    patch->planar = true;
    patch->groups = dnl_groups_in_box(p, lanes / 2);
    patch->channels = patch->groups * p->inputs;
    /* A run may be far shorter than its maximum, but clears a whole patch. */
    dnl_size_patch(s->backend->cpu, p, p->dynamic_width ? WIDEST / 4 : WIDEST, 4 * (int64_t)lanes,
                   patch);

    double apart = 0;
    if (taps > 1 && taps <= MOST_PARTS && p->outputs <= FEW_OUTPUTS && !patch->folded[DNL_X] &&
        !p->dynamic_width) {
        dnl_price_thin(s, t, taps);
        apart = c->cycles;
    }
    dnl_price_thin(s, t, 1);
    if (apart > 0 && apart < c->cycles)
        dnl_price_thin(s, t, taps);
    return true;
}

/* Builds the kernel that adds up the parts of so many pixels. It reads only ahead of what it
 * writes. */
DNL_COLD static void dnl_build_part_adder(dnl_setup *s, const dnl_thin *t, int64_t width,
                                          dnl_kernel *kernel)
{
    const dnl_convolver *c = &t->base;
    dnl_series parts = {DNL_SLOT_DST, 0,
                        t->sums_channel / t->parts + 4 * c->problem.axis[DNL_X].dilation};
    dnl_program program = dnl_new_program(s);
    dnl_value sum = dnl_load_item(&program, parts, 0);
    for (int i = 1; i < t->parts; i++)
        sum = dnl_lane_add(&program, sum, dnl_load_item(&program, parts, i));
    dnl_store_item(&program, parts, 0, sum);
    dnl_dim outputs = dnl_copy_dim(c->patch.groups * c->outputs, 0, t->sums_channel),
            pixels = dnl_copy_dim(width, 0, 4);
    dnl_kernel_desc desc;
    dnl_describe_kernel(&desc, DNL_METHOD_MAP, &outputs, &pixels, &program);
    s->backend->build(s->backend, &desc, kernel);
}

DNL_COLD static void dnl_build_thin(dnl_setup *s, dnl_thin *t, dnl_output out)
{
    dnl_convolver *c = &t->base;
    const dnl_conv_problem *p = &c->problem;
    const dnl_axis *x = &p->axis[DNL_X];
    const dnl_terms *terms = &t->terms;
    c->name = t->parts > 1 ? "direct on pixels, in parts" : "direct on pixels";
    c->compute = dnl_compute_thin;
    c->prepare = dnl_prepare_thin;
    dnl_share_rows(c);
    t->pairs = dnl_list_terms(s, terms, true, 4 * terms->k);
    t->row_bytes = 4 * terms->k * terms->count;
    const int64_t output_bytes = t->parts * t->row_bytes;
    const int64_t strides[] = {4 * terms->packed[DNL_Z],
                               4 * terms->packed[DNL_Y],
                               t->parts > 1 ? t->row_bytes : 4 * terms->packed[DNL_X],
                               4 * terms->packed[DNL_INPUTS],
                               output_bytes,
                               p->outputs * output_bytes};
    t->copy = dnl_build_weight_copy(s, p, strides);
    c->parts = 1;
    c->prepared_bytes = p->groups * p->outputs * output_bytes;

    dnl_dim pixels, channels;
    dnl_finished_row_dims(c, 0, 0, &pixels, &channels);
    if (t->sums_channel) {
        dnl_build_finisher(s, c, &out, 4, t->sums_channel);
        c->scratch_bytes = channels.size * t->sums_channel;
        pixels = dnl_copy_dim(0, 0, 4);
        channels = dnl_copy_dim(0, 0, t->sums_channel / t->parts);
    }
    channels.size = p->outputs * t->parts;
    dnl_program program;
    dnl_kernel_desc desc;
    dnl_describe_kernel(&desc, DNL_METHOD_BROADCAST, &channels, &pixels, &program);
    if (t->sums_channel)
        program = dnl_raw_store_program(s, DNL_SLOT_DST);
    else
        dnl_use_output(s, &desc, &c->tile, out, &program);
    dnl_layout a = {t->row_bytes, 4, false}, b = {terms->k_stride, 4, true};
    dnl_use_tile(&desc, &c->tile);
    desc.layout[DNL_SLOT_A] = a;
    desc.layout[DNL_SLOT_B] = b;
    desc.layout[DNL_SLOT_DST].padded = t->sums_channel != 0;
    desc.b_panel = 4 * (int64_t)c->tile.nr;
    desc.k = terms->k;
    desc.batch = DNL_BATCH_LIST;
    desc.row_counts = DNL_ROWS_EXACT;
    desc.prefetch_rate = dnl_row_prefetch_rate(s->backend->cpu, c);
    desc.output_is_near = true;

    int64_t whole = p->dynamic_width ? dnl_min(c->tile.nr, c->patch.width) : c->patch.width;
    const int64_t widths[] = {whole, (p->dynamic_width ? c->patch.width : x->out) % whole};
    for (int last = 0; last < 2 && widths[last] > 0; last++) {
        desc.cols = widths[last] + (t->parts - 1) * x->dilation;
        s->backend->build(s->backend, &desc, &t->kernels[last]);
    }
    for (int last = 0; last < 2 && widths[last] > 0 && t->parts > 1; last++)
        dnl_build_part_adder(s, t, widths[last], &t->adders[last]);
    dnl_add_convolver(s, c);
}

#endif
