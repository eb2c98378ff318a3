/* Chooses direct convolution's patch, blocks and trimmed axis by estimated cycles, and builds its
 * kernels. */
#ifndef DNL_OPS_CONV_DIRECT_PLAN_H
#define DNL_OPS_CONV_DIRECT_PLAN_H

#include "direct.h"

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
    enum { PIXELS = 144, FEW_PIXELS = 32 };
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
    terms = dnl_max(d->terms_a_tap, 1);
    d->terms_a_call = whole ? terms : dnl_even_block(terms, budget / (per_term * c->tile.nr), 1);
}

DNL_COLD static double dnl_direct_cycles(const dnl_setup *s, const dnl_direct *d,
                                         const dnl_product *product)
{
    const double call = 30, term = 3; /* the second is for each tile */
    const double trip = 2,
                 lower_tiles = 1.03; /* for each vector of sums; and as trimming leaves them */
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
    double tiles =
        (double)(dnl_div_up(product->m, c->tile.mr) * dnl_div_up(p->outputs, c->tile.nr));
    double multiplies =
        calls * (c->tile.cycles * scale + call + term * tiles * (double)d->terms.count);
    for (int i = 0; i < DNL_AXES; i++)
        multiplies *= patch->trimmed[i] ? dnl_share_kept(&p->axis[i]) : 1;
    if (d->terms_an_outer_tap)
        multiplies += calls * call;
    if (d->by_taps) /* each is another trip through the sums */
        multiplies = lower_tiles * multiplies +
                     calls * (double)p->axis[d->outermost].taps *
                         (2 * call +
                          trip * (double)(product->m * dnl_div_up(p->outputs, s->backend->lanes)));
    if (d->checks_weights && !dnl_is_constant(s, p->route.b))
        multiplies += depth * (double)(p->groups * dnl_div_up(p->outputs, s->backend->lanes)) * 2;
    double weights = depth * (double)(patch->groups * p->outputs * dnl_type_size(c->tile.format.b));
    double waiting = weights <= (double)cpu->l2_bytes
                         ? 0
                         : boxes / (double)patch->planes * dnl_stream_cycles(cpu, weights);
    double copied = !patch->in_place ? boxes
                    : patch->bytes   ? dnl_smaller(boxes, 2 * (double)p->batch.size)
                                     : 0;
    return boxes / (double)patch->planes * dnl_cycles_a_box + dnl_overlapped(multiplies, waiting) +
           copied * dnl_patch_cycles(s->backend, patch, p) +
           (d->sums_pixel ? dnl_finishing_cycles(s, c, d->sums_pixel, 4) : 0);
}

/* `trimmed` has a bit for each axis that is to be. Returns false if no piece allows them all. */
DNL_COLD static bool dnl_choose_pieces(dnl_direct *d, bool seamless, int trimmed)
{
    const dnl_conv_problem *p = &d->base.problem;
    d->outermost = !seamless || trimmed >> DNL_X ? DNL_X : trimmed >> DNL_Y ? DNL_Y : DNL_Z;
    d->by_taps = trimmed >> d->outermost;
    for (int i = 0; i < DNL_AXES; i++)
        d->base.patch.trimmed[i] = trimmed >> i & 1;
    d->trimmed_axis = trimmed >> DNL_Y & 1 && d->outermost == DNL_X ? DNL_Y : DNL_Z;
    d->checks_weights = trimmed && !dnl_is_integer(p->weights_type);
    bool planes_are_images = d->outermost == DNL_Z && p->axis[DNL_Z].out == 1;
    return !(trimmed & 1 << DNL_Z && (d->trimmed_axis == DNL_Y || planes_are_images));
}

/* Lets kernels read a channels-last src where it is, if they take its type, and if few boxes or
 * none meet padding. */
DNL_COLD static void dnl_try_in_place(const dnl_cpu *cpu, dnl_convolver *c)
{
    const dnl_conv_problem *p = &c->problem;
    const dnl_axis *x = &p->axis[DNL_X];
    dnl_conv_patch *patch = &c->patch;
    int64_t size = dnl_type_size(p->src_type);
    if (patch->type != p->src_type || p->src_channel != size || p->inputs == 0 ||
        patch->channels != patch->groups * p->inputs || x->src_stride <= 0 || x->stride > x->in ||
        dnl_rows_in_l1(x->stride * x->src_stride) < c->tile.mr)
        return;
    /* Only along a single long row can some boxes be copied and others not. */
    bool long_row = x->src_stride >= patch->channels * size &&
                    (p->dynamic_width || x->out > 2 * patch->width) &&
                    (double)dnl_patch_extent(x, false, patch->width) * (double)x->src_stride <
                        (double)cpu->l2_bytes / 4;
    for (int i = DNL_Z; i < DNL_X; i++)
        long_row = long_row && p->axis[i].in * p->axis[i].taps * p->axis[i].out == 1 &&
                   p->axis[i].pad == 0;
    if (dnl_has_padding(p) && !long_row)
        return;
    c->reads_src = patch->in_place = true;
    DNL_CLEAR(patch->folded);
    dnl_lay_out_patch(patch, p, 1);
}

DNL_COLD static bool dnl_plan_direct_by(const dnl_setup *s, const dnl_conv_problem *p,
                                        dnl_method method, bool seamless, int trimmed,
                                        dnl_direct *d)
{
    enum { WIDEST = 256 };
    dnl_convolver *c = &d->base;
    dnl_conv_patch *patch = &c->patch;
    DNL_CLEAR(*d);
    c->problem = *p;
    d->method = method;
    if (!dnl_choose_pieces(d, seamless, trimmed))
        return false;
    /* A matrix unit takes each tap's channels in granules of its own choice, so it is asked about
     * one. The format may follow the number of pixels, which is only known roughly at first. */
    int64_t pixels = p->axis[DNL_X].out * (d->outermost < DNL_X ? p->axis[DNL_Y].out : 1) *
                     (d->outermost < DNL_Y ? dnl_most_planes(p) : 1);
    dnl_product product =
        dnl_product_of(method, p->src_type, p->weights_type, dnl_min(pixels, WIDEST), p->outputs,
                       p->inputs * (method == DNL_METHOD_TILES ? 1 : dnl_conv_taps(p)));
    product.any_rows = p->dynamic_width;
    product.may_narrow = s->options->math == DNL_MATH_BF16;
    product.may_shift = true;
    if (!s->backend->tile(s->backend, &product, &c->tile))
        return false;
    if (trimmed && (p->has_zero_point || dnl_shift_between(p->src_type, c->tile.format.a)))
        return false; /* the padding is not stored as zeros */

    int64_t inputs = dnl_round_up(p->inputs, dnl_granule(&c->tile));
    patch->type = c->tile.format.a;
    patch->groups = inputs == p->inputs ? dnl_groups_in_box(p, s->backend->lanes) : 1;
    patch->channels = patch->groups * inputs;
    if (seamless)
        dnl_size_seamless_patch(s->backend->cpu, p, patch);
    else
        dnl_size_patch(s->backend->cpu, p, WIDEST, 1, patch);
    if (!seamless && !trimmed)
        dnl_try_in_place(s->backend->cpu, c);
    d->terms = dnl_order_terms(patch, p, inputs);
    d->terms_a_tap = d->terms.count / (d->by_taps ? p->axis[d->outermost].taps : 1);
    if (d->trimmed_axis < d->outermost && patch->trimmed[d->trimmed_axis])
        d->terms_an_outer_tap = d->terms_a_tap / p->axis[d->trimmed_axis].taps;
    dnl_block_direct_weights(s->backend->cpu, d);

    bool keeps_box = seamless || d->terms_a_call < d->terms.count;
    bool writes_dst = !keeps_box && (patch->groups == 1 || p->outputs >= s->backend->lanes / 2) &&
                      p->channel.stride[DNL_SLOT_DST] == dnl_type_size(p->dst_type);
    d->sums_pixel = writes_dst ? 0 : dnl_odd_lines(4 * patch->groups * c->outputs);
    if (!writes_dst)
        dnl_try_joining_rows(s->backend, c, d->sums_pixel, keeps_box);
    d->sums_row = keeps_box || c->rows_run_on ? patch->width * d->sums_pixel : 0;
    c->cycles = dnl_direct_cycles(s, d, &product);
    return true;
}

/* Replaces `d` with any cheaper plan, or fills it in if it has no cycles. `other` is room to work
 * in. */
DNL_COLD static void dnl_try_direct(const dnl_setup *s, const dnl_conv_problem *p, dnl_direct *d,
                                    dnl_direct *other)
{
    enum { SHORT_ROW = 40 };
    const double worth_trimming = 0.97;
    bool short_rows = p->axis[DNL_X].out <= SHORT_ROW && !p->dynamic_width;
    int worthy = 0;
    for (int i = 0; i < DNL_AXES && !p->dynamic_width && p->inputs > 0; i++)
        worthy |= (dnl_share_kept(&p->axis[i]) < worth_trimming) << i;

    for (int trimmed = 0; trimmed <= worthy; trimmed++) {
        for (int i = 0; i < (trimmed ? 2 : 4) && !(trimmed & ~worthy); i++) {
            bool seamless = i & 1;
            if ((short_rows || !seamless) &&
                dnl_plan_direct_by(s, p, i & 2 ? DNL_METHOD_TILES : DNL_METHOD_BROADCAST, seamless,
                                   trimmed, other) &&
                (other->base.cycles < d->base.cycles || d->base.cycles == 0))
                *d = *other;
        }
    }
}

/* ---- Building -------------------------------------------------------------------------------- */

/* An integer src with a zero point or a shift needs the sum of each output channel's weights. */
DNL_COLD static void dnl_take_zero_point(dnl_convolver *c, dnl_output *out)
{
    out->src_shift = c->patch.shift = dnl_shift_between(c->problem.src_type, c->tile.format.a);
    c->patch.zero_point = out->src_zero;
    if (!out->src_zero && !out->src_shift)
        out->weights_sums = 0;
    c->sums_slot = out->weights_sums;
    if (c->sums_slot)
        c->problem.channel.stride[c->sums_slot] = 4;
}

DNL_COLD static void dnl_build_weight_sums(dnl_setup *s, dnl_direct *d)
{
    dnl_convolver *c = &d->base;
    const dnl_conv_problem *p = &c->problem;
    c->sums_offset = c->prepared_bytes;
    c->prepared_bytes += 4 * p->groups * p->outputs + d->checks_weights;
    c->conclude = d->checks_weights ? dnl_conclude_direct : NULL;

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

DNL_COLD static void dnl_build_for_pixels(dnl_setup *s, const dnl_direct *d, dnl_kernel_desc *desc,
                                          int64_t pixels)
{
    dnl_direct_kernels *size = dnl_kernels_for(d, pixels);
    if (size->pixels == pixels)
        return;
    desc->rows = size->pixels = pixels;
    dnl_build_full_and_last(s, desc, d->base.problem.outputs, size->kernels);
}

/* Builds kernels for each number of pixels that a call will bring. */
DNL_COLD static void dnl_build_direct_kernels(dnl_setup *s, dnl_direct *d, dnl_kernel_desc *desc)
{
    const dnl_conv_problem *p = &d->base.problem;
    const dnl_conv_patch *patch = &d->base.patch;
    const dnl_axis *axis = &p->axis[d->outermost];
    const int64_t boxes[] = {patch->planes, patch->rows, patch->width};
    int64_t taps = d->by_taps ? axis->taps : 0;
    /* Beside the whole and the last, each tap can cut two boxes short. */
    d->sizes = (dnl_direct_kernels *)dnl_keep(s, (size_t)(3 + 2 * taps) * sizeof *d->sizes);
    if (!d->sizes)
        return;
    int64_t slice =
        (d->outermost < DNL_X ? patch->width : 1) * (d->outermost < DNL_Y ? patch->rows : 1);
    int64_t box = boxes[d->outermost];
    desc->row_counts = p->dynamic_width ? DNL_ROWS_ANY : DNL_ROWS_EXACT;
    dnl_build_for_pixels(s, d, desc, box * slice);
    if (p->dynamic_width) {
        d->sizes->pixels = 0;
        return;
    }
    dnl_build_for_pixels(s, d, desc,
                         d->outermost == DNL_Z ? dnl_rows_in_last_box(patch, p) * patch->width
                                               : axis->out % box * slice);
    for (int64_t tap = 0; tap < taps; tap++) {
        for (int64_t start = 0; start < axis->out; start += box) {
            dnl_reach outputs =
                dnl_outputs_of_tap(axis, tap, start, dnl_min(box, axis->out - start));
            dnl_build_for_pixels(s, d, desc, (outputs.end - outputs.first) * slice);
        }
    }
}

DNL_COLD static void dnl_build_direct(dnl_setup *s, dnl_direct *d, dnl_output out)
{
    enum { FEWEST_PIXELS_TO_PREFETCH = 12 }; /* with fewer, memory is the limit anyway */
    dnl_convolver *c = &d->base;
    const dnl_conv_problem *p = &c->problem;
    c->name = d->method == DNL_METHOD_TILES         ? "direct on tiles"
              : d->by_taps || d->terms_an_outer_tap ? "direct, trimmed"
                                                    : "direct";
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
        dnl_take_zero_point(c, &out);
    if (c->sums_slot || d->checks_weights)
        dnl_build_weight_sums(s, d);

    int64_t box_rows = c->patch.planes * c->patch.rows;
    dnl_dim pixels, channels;
    dnl_finished_row_dims(c, 0, 0, &pixels, &channels);
    if (d->sums_pixel) {
        dnl_build_finisher(s, c, &out, d->sums_pixel, 4);
        /* A group's partial sums are read as whole vectors, so the last may pass the end. */
        c->scratch_bytes =
            dnl_max(c->patch.width * d->sums_pixel, box_rows * d->sums_row) + DNL_CACHE_LINE;
        pixels = dnl_copy_dim(pixels.size * (c->patch.seamless ? box_rows : 1), 0, d->sums_pixel);
        channels = dnl_copy_dim(0, 0, 4);
    }
    channels.size = c->outputs;
    dnl_program program;
    dnl_kernel_desc desc;
    dnl_describe_kernel(&desc, d->method, &pixels, &channels, &program);
    if (d->sums_pixel)
        program = dnl_raw_store_program(s, DNL_SLOT_DST);
    else
        dnl_use_output(s, &desc, &c->tile, out, &program);
    dnl_describe_patch_product(&desc, &c->patch, &d->terms, &d->panels, &c->tile);
    desc.prefetch_rate =
        dnl_row_prefetch_rate(s->backend->cpu, c) +
        (d->far_weights ? dnl_type_size(c->tile.format.b) / (double)(box_rows * c->patch.width)
                        : 0);
    dnl_layout partial = {d->sums_pixel, 4, true};
    desc.layout[DNL_SLOT_PARTIAL] = partial;
    desc.resumes = d->terms_a_call < d->terms.count;
    desc.output_is_near = d->sums_pixel || c->far_images;
    d->patch_piece = d->outermost == DNL_Y ? c->patch.plane : c->patch.output[DNL_Y];
    d->sums_piece = d->sums_row * (d->outermost == DNL_Y ? c->patch.rows : 1);
    dnl_build_direct_kernels(s, d, &desc);
    dnl_add_convolver(s, c);
}

#endif
