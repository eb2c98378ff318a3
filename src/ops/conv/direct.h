/* Direct convolution with output channels in the lanes: each row of a box is one BRGEMM, whose rows
 * are the pixels and whose terms are the taps. It takes every type and every geometry.
 *
 * Rows too short to fill a register tile go into a seamless patch, so that a whole box is one
 * BRGEMM. Weights too deep for L2 are taken a few terms at a time, for all the box's rows. */
#ifndef DNL_OPS_CONV_DIRECT_H
#define DNL_OPS_CONV_DIRECT_H

#include "forward_plan.h"
#include "weights.h"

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
    dnl_kernel kernels[2][2]; /* [a last box, with fewer pixels in a call][the last channels] */
    dnl_kernel summing[2];    /* [the last panel]: a row of ones times the weights */
} dnl_direct;

/* The weights that come after a block's terms from `term` on. */
static dnl_region dnl_weights_ahead(const dnl_direct *d, const dnl_conv_block *block, int64_t term)
{
    const dnl_convolver *c = &d->base;
    int64_t per_output = d->panels.panel_bytes / c->tile.nr, next = block->output;
    term += d->terms_a_call;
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

/* Makes the sums of one row of a box, or of all of a seamless one. The call has the terms. */
static inline void dnl_multiply_row(const dnl_direct *d, const dnl_conv_block *block, int64_t row,
                                    dnl_region *ahead, dnl_call *call)
{
    const dnl_convolver *c = &d->base;
    const dnl_conv_problem *p = &c->problem;
    const dnl_conv_patch *patch = &c->patch;
    int64_t full = patch->width * (patch->seamless ? patch->planes * patch->rows : 1);
    const dnl_kernel *kernel =
        &d->kernels[call->rows < full && !p->dynamic_width][block->outputs < c->outputs];
    for (int64_t group = 0; group < block->box.groups; group++) {
        dnl_look_ahead_from_row(block, row, group, ahead);
        call->slot[DNL_SLOT_A] =
            (char *)block->patch + row * patch->output[DNL_Y] + group * p->inputs * patch->channel;
        call->slot[DNL_SLOT_B] =
            (char *)block->weights +
            d->panels.panel_bytes * (group * d->panels.panels + block->output / c->tile.nr);
        if (d->sums_pixel)
            call->slot[DNL_SLOT_DST] = call->slot[DNL_SLOT_PARTIAL] =
                block->scratch + row * d->sums_row + 4 * group * p->outputs;
        else
            dnl_aim_at_output(c, block, row, 0, call);
        dnl_call_kernel(kernel, call);
    }
}

static void dnl_compute_direct(const dnl_convolver *c, dnl_conv_block *block)
{
    const dnl_direct *d = (const dnl_direct *)c;
    const dnl_box *box = &block->box;
    int64_t calls = c->patch.seamless ? 1 : box->rows, term = 0;
    dnl_region ahead[DNL_MOST_REGIONS];
    dnl_call call;
    call.rows = box->width * (c->patch.seamless ? box->planes * box->rows : 1);
    call.ahead = ahead;
    block->weights += box->group * d->panels.panels * d->panels.panel_bytes;
    do {
        call.count = dnl_min(d->terms_a_call, d->terms.count - term);
        call.pairs = d->pairs + term;
        call.partials = term > 0;
        for (int64_t row = 0; row < calls; row++) {
            if (d->far_weights)
                ahead[0] =
                    dnl_parts_of_region(dnl_weights_ahead(d, block, term), row, row + 1, calls);
            dnl_multiply_row(d, block, row, ahead + d->far_weights, &call);
            if (d->sums_pixel && !d->sums_row)
                dnl_finish_rows(c, block, row, 1, block->scratch, 0);
        }
        term += call.count;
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
    const dnl_direct *d = (const dnl_direct *)c;
    dnl_call call;
    call.slot[DNL_SLOT_B] =
        dnl_pack_weight_panel(&d->panels, &c->problem, weights, prepared, panel);
    if (!c->sums_slot)
        return;
    int64_t first = panel % d->panels.panels * c->tile.nr;
    call.rows = 1;
    call.slot[DNL_SLOT_A] = c->tile.format.a == DNL_S16 ? (char *)wide_ones : (char *)ones;
    call.slot[DNL_SLOT_DST] =
        prepared + c->sums_offset + 4 * (panel / d->panels.panels * c->problem.outputs + first);
    dnl_call_kernel(&d->summing[c->problem.outputs - first < c->tile.nr], &call);
}

/* ---- Planning -------------------------------------------------------------------------------- */

/* Few channels to a group would leave the movers' lanes empty, so a box then takes several groups.
 */
DNL_COLD static int64_t dnl_groups_in_box(const dnl_conv_problem *p, int lanes)
{
    return dnl_even_block(
        p->groups, dnl_max(2 * (int64_t)lanes / dnl_max(dnl_min(p->inputs, p->outputs), 1), 1), 1);
}

/* Folds whatever would leave a seam, and takes enough pixels to fill several register tiles. */
DNL_COLD static void dnl_size_seamless_patch(const dnl_cpu *cpu, const dnl_conv_problem *p,
                                             dnl_conv_patch *patch)
{
    enum { PIXELS = 96, FEW_PIXELS = 32 };
    const dnl_axis *y = &p->axis[DNL_Y];
    bool stacks = y->out * p->axis[DNL_X].out <= FEW_PIXELS && dnl_most_planes(p) > 1;
    patch->seamless = patch->folded[DNL_Z] = patch->folded[DNL_X] = true;
    patch->folded[DNL_Y] = stacks || y->stride > 1 || dnl_is_smaller_folded(y, y->out);
    patch->width = p->axis[DNL_X].out;
    patch->rows = 1;
    dnl_lay_out_patch(patch, p, 1);
    int64_t most = dnl_min(PIXELS / patch->width, cpu->l2_bytes / dnl_max(patch->output[DNL_Y], 1));
    patch->rows = dnl_even_block(y->out, most, 1);
    patch->planes = stacks ? dnl_even_block(dnl_most_planes(p), most / y->out, 1) : 1;
    dnl_lay_out_patch(patch, p, 1);
}

/* Blocks of output channels, and of terms, whose weights stay in L2. */
DNL_COLD static void dnl_block_direct_weights(const dnl_cpu *cpu, dnl_direct *d)
{
    dnl_convolver *c = &d->base;
    const dnl_conv_problem *p = &c->problem;
    int64_t budget = cpu->l2_bytes / 4, terms = dnl_max(d->terms.count, 1);
    int64_t per_term = dnl_max(d->terms.k, 1) * dnl_type_size(c->tile.format.b);
    bool whole = c->patch.groups > 1;
    c->outputs =
        whole ? p->outputs : dnl_even_block(p->outputs, budget / (terms * per_term), c->tile.nr);
    whole |= terms * per_term * c->tile.nr <= budget * 3 / 2;
    d->terms_a_call = whole ? terms : dnl_even_block(terms, budget / (per_term * c->tile.nr), 1);
}

DNL_COLD static double dnl_direct_cycles(const dnl_setup *s, const dnl_direct *d,
                                         const dnl_product *product)
{
    const double call = 30;
    const dnl_convolver *c = &d->base;
    const dnl_conv_problem *p = &c->problem;
    const dnl_conv_patch *patch = &c->patch;
    const dnl_cpu *cpu = s->backend->cpu;
    double boxes = dnl_box_count(patch, p), depth = (double)(d->terms.k * d->terms.count);
    double calls =
        boxes * (double)(patch->rows * patch->groups * patch->width) / (double)product->m;
    double scale = d->method == DNL_METHOD_TILES ? (double)dnl_conv_taps(p) * 0.5 + 0.5
                   : product->k                  ? depth / (double)product->k
                                                 : 1;
    double multiplies = calls * (c->tile.cycles * scale + call);
    double weights = depth * (double)(patch->groups * p->outputs * dnl_type_size(c->tile.format.b));
    double waiting = weights <= (double)cpu->l2_bytes
                         ? 0
                         : boxes / (double)patch->planes * dnl_stream_cycles(cpu, weights);
    return dnl_overlapped(multiplies, waiting) + boxes * dnl_patch_cycles(s->backend, patch, p) +
           (d->sums_pixel ? dnl_finishing_cycles(s, c, d->sums_pixel, 4) : 0);
}

DNL_COLD static bool dnl_plan_direct_by(const dnl_setup *s, const dnl_conv_problem *p,
                                        dnl_method method, bool seamless, dnl_direct *d)
{
    enum { WIDEST = 256 };
    dnl_convolver *c = &d->base;
    dnl_conv_patch *patch = &c->patch;
    DNL_CLEAR(*d);
    c->problem = *p;
    d->method = method;
    /* A matrix unit takes each tap's channels in granules of its own choice, so it is asked about
     * one. The format may follow the number of pixels, which is only known roughly at first. */
    int64_t pixels = p->axis[DNL_X].out * (seamless ? p->axis[DNL_Y].out * dnl_most_planes(p) : 1);
    dnl_product product =
        dnl_product_of(method, p->src_type, p->weights_type, dnl_min(pixels, WIDEST), p->outputs,
                       p->inputs * (method == DNL_METHOD_TILES ? 1 : dnl_conv_taps(p)));
    product.any_rows = p->dynamic_width;
    product.may_narrow = s->options->math == DNL_MATH_BF16;
    product.may_shift = true;
    if (!s->backend->tile(s->backend, &product, &c->tile))
        return false;

    int64_t inputs = dnl_round_up(p->inputs, dnl_granule(&c->tile));
    patch->type = c->tile.format.a;
    patch->groups = inputs == p->inputs ? dnl_groups_in_box(p, s->backend->lanes) : 1;
    patch->channels = patch->groups * inputs;
    if (seamless)
        dnl_size_seamless_patch(s->backend->cpu, p, patch);
    else
        dnl_size_patch(s->backend->cpu, p, WIDEST, 1, patch);
    d->terms = dnl_order_terms(patch, p, inputs);
    dnl_block_direct_weights(s->backend->cpu, d);

    bool keeps_box = seamless || d->terms_a_call < d->terms.count;
    bool writes_dst = !keeps_box && patch->groups == 1 &&
                      p->channel.stride[DNL_SLOT_DST] == dnl_type_size(p->dst_type);
    d->sums_pixel = writes_dst ? 0 : dnl_odd_lines(4 * patch->groups * c->outputs);
    d->sums_row = keeps_box ? patch->width * d->sums_pixel : 0;
    c->cycles = dnl_direct_cycles(s, d, &product);
    return true;
}

/* `other` is room to work in. */
DNL_COLD static void dnl_plan_direct(const dnl_setup *s, const dnl_conv_problem *p, dnl_direct *d,
                                     dnl_direct *other)
{
    enum { SHORT_ROW = 40 };
    bool short_rows = p->axis[DNL_X].out <= SHORT_ROW && !p->dynamic_width;
    dnl_plan_direct_by(s, p, DNL_METHOD_BROADCAST, false, d);
    for (int i = 1; i < 4; i++) {
        bool seamless = i & 1;
        if ((short_rows || !seamless) &&
            dnl_plan_direct_by(s, p, i & 2 ? DNL_METHOD_TILES : DNL_METHOD_BROADCAST, seamless,
                               other) &&
            other->base.cycles < d->base.cycles)
            *d = *other;
    }
}

/* ---- Building -------------------------------------------------------------------------------- */

/* An integer src with a zero point or a shift needs the sum of each output channel's weights. */
DNL_COLD static void dnl_build_weight_sums(dnl_setup *s, dnl_direct *d, dnl_output *out)
{
    dnl_convolver *c = &d->base;
    dnl_conv_problem *p = &c->problem;
    out->src_shift = c->patch.shift = dnl_shift_between(p->src_type, c->tile.format.a);
    c->patch.zero_point = out->src_zero;
    if (!out->src_zero && !out->src_shift) {
        out->weights_sums = 0;
        return;
    }
    c->sums_slot = out->weights_sums;
    c->sums_offset = c->prepared_bytes;
    c->prepared_bytes += 4 * p->groups * p->outputs;
    p->channel.stride[c->sums_slot] = 4;

    dnl_program program = dnl_raw_store_program(s, DNL_SLOT_DST);
    dnl_dim row = dnl_copy_dim(1, 0, 0), cols = dnl_copy_dim(c->tile.nr, 0, 4);
    dnl_tile tile = {c->tile.format, 1, c->tile.nr, 0, 1, false, false, 0};
    if (dnl_is_int8(tile.format.a))
        tile.format.a = tile.format.b == DNL_S8 ? DNL_U8 : DNL_S8;
    dnl_kernel_desc desc;
    dnl_describe_kernel(&desc, DNL_METHOD_BROADCAST, &row, &cols, &program);
    dnl_describe_patch_product(&desc, &c->patch, &d->terms, &d->panels, &tile);
    desc.layout[DNL_SLOT_A].row = desc.layout[DNL_SLOT_A].col = 0;
    desc.k = d->terms.k * d->terms.count;
    desc.batch = DNL_BATCH_SINGLE;
    dnl_build_full_and_last(s, &desc, p->outputs, d->summing);
}

DNL_COLD static void dnl_build_direct(dnl_setup *s, dnl_direct *d, dnl_output out)
{
    enum { FEWEST_PIXELS_TO_PREFETCH = 12 }; /* with fewer, memory is the limit anyway */
    dnl_convolver *c = &d->base;
    const dnl_conv_problem *p = &c->problem;
    c->name = d->method == DNL_METHOD_TILES ? "direct on tiles" : "direct";
    c->compute = dnl_compute_direct;
    c->prepare = dnl_prepare_direct;
    /* Of the image and the weights, the workers share out the larger, and each reads all of the
     * other. */
    if (c->workers > 1 && c->patch.groups == 1 &&
        dnl_box_count(&c->patch, p) * (double)(c->patch.rows * c->patch.width) < (double)p->outputs)
        c->outputs = dnl_min(
            c->outputs,
            dnl_block_for_count(p->outputs, (int64_t)DNL_TASKS_A_WORKER * c->workers, c->tile.nr));
    dnl_share_rows(c);
    dnl_build_weight_panels(s, &d->panels, p, &d->terms, &c->tile);
    d->pairs = dnl_list_terms(s, &d->terms, false, d->panels.term_bytes);
    c->parts = p->groups * d->panels.panels;
    c->prepared_bytes = c->parts * d->panels.panel_bytes;
    d->far_weights =
        c->patch.planes * c->patch.rows * c->patch.width >= FEWEST_PIXELS_TO_PREFETCH &&
        (c->outputs < p->outputs || d->terms_a_call < d->terms.count) &&
        d->panels.panels * d->panels.panel_bytes > s->backend->cpu->l2_bytes / 2;
    if (out.sum_type == DNL_S32)
        dnl_build_weight_sums(s, d, &out);

    int64_t box_rows = c->patch.planes * c->patch.rows;
    dnl_dim pixels, channels;
    dnl_finished_row_dims(c, 0, 0, &pixels, &channels);
    if (d->sums_pixel) {
        dnl_build_finisher(s, c, &out, d->sums_pixel, 4);
        c->scratch_bytes = dnl_max(c->patch.width * d->sums_pixel, box_rows * d->sums_row);
        pixels = dnl_copy_dim(pixels.size * (c->patch.seamless ? box_rows : 1), 0, d->sums_pixel);
        channels = dnl_copy_dim(c->outputs, 0, 4);
    }
    dnl_program program;
    dnl_kernel_desc desc;
    dnl_describe_kernel(&desc, d->method, &pixels, &channels, &program);
    if (d->sums_pixel)
        program = dnl_raw_store_program(s, DNL_SLOT_DST);
    else
        dnl_use_output(s, &desc, &c->tile, out, &program);
    dnl_describe_patch_product(&desc, &c->patch, &d->terms, &d->panels, &c->tile);
    desc.row_counts = p->dynamic_width ? DNL_ROWS_ANY : DNL_ROWS_EXACT;
    desc.prefetch_rate =
        dnl_row_prefetch_rate(s->backend->cpu, c) +
        (d->far_weights ? dnl_type_size(c->tile.format.b) / (double)(box_rows * c->patch.width)
                        : 0);
    dnl_layout partial = {d->sums_pixel, 4, true};
    desc.layout[DNL_SLOT_PARTIAL] = partial;
    desc.resumes = d->terms_a_call < d->terms.count;
    desc.output_is_near = d->sums_pixel || c->far_images;
    dnl_build_full_and_last(s, &desc, p->outputs, d->kernels[0]);
    desc.rows = c->patch.seamless  ? dnl_rows_in_last_box(&c->patch, p) * c->patch.width
                : p->dynamic_width ? 0
                                   : p->axis[DNL_X].out % c->patch.width;
    dnl_build_full_and_last(s, &desc, p->outputs, d->kernels[1]);
    dnl_add_convolver(s, c);
}

#endif
