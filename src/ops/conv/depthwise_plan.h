/* Chooses a depthwise convolution's runs and boxes, and builds their kernels. */
#ifndef DNL_OPS_CONV_DEPTHWISE_PLAN_H
#define DNL_OPS_CONV_DEPTHWISE_PLAN_H

#include "depthwise.h"

/* ---- Planning -------------------------------------------------------------------------------- */

/* The longest run whose program fits, with an epilogue of so many steps and values. */
DNL_COLD static int64_t dnl_longest_run(const dnl_backend *backend, const dnl_conv_problem *p,
                                        int steps, int values)
{
    const dnl_axis *x = &p->axis[DNL_X];
    int64_t taps = dnl_conv_taps(p), input_steps = p->src_type == DNL_F32 ? 1 : 3;
    int64_t run =
        dnl_min(DNL_MAX_RUN,
                backend->live_values - dnl_max(x->taps + 1 + dnl_is_integer(p->src_type), values));
    for (; run > 0; run--) {
        int64_t inputs = taps / x->taps * dnl_min(run * x->taps, dnl_patch_extent(x, false, run));
        if (1 + taps + run * (taps + steps + 1) + inputs * input_steps <= DNL_MAX_STEPS)
            break;
    }
    return run;
}

/* It is then prefetched, and short runs read a channels-last image more nearly in order. */
static bool dnl_waits_for_memory(const dnl_conv_problem *p, int lanes)
{
    const double far_bytes = 12 << 20;
    double pixels = (double)(p->batch.size * p->axis[DNL_Y].in * p->axis[DNL_X].in);
    return pixels * (double)(p->groups * p->src_channel) > far_bytes && p->groups > lanes &&
           dnl_conv_taps(p) <= 9 && p->axis[DNL_X].stride * p->axis[DNL_Y].stride == 1 &&
           p->axis[DNL_Y].out > 1;
}

/* The channels in a box. A channels-last image is read fastest in whole pixels, so long as their
 * weights stay in L1, and in whole rows, so long as L2 can hold those of a window. Any other goes a
 * cache line of channels at a time, or more if their planes fit in L1. */
DNL_COLD static int64_t dnl_depthwise_channels(const dnl_cpu *cpu, const dnl_conv_problem *p,
                                               bool channels_last)
{
    enum { LINE = DNL_CACHE_LINE / 4, MOST_PLANES = 128, PIECE = 64 /* of a long signal */ };
    const dnl_axis *x = &p->axis[DNL_X], *y = &p->axis[DNL_Y];
    bool long_signal = channels_last && y->out == 1 && x->out > DNL_WIDEST_DEPTHWISE_BOX;
    int64_t taps = dnl_conv_taps(p),
            row = 4 * dnl_patch_extent(x, false, long_signal ? (int64_t)PIECE : x->out);
    int64_t most = channels_last
                       ? dnl_min(cpu->l1_bytes / (taps > 9 ? 2 : 6) / (4 * taps),
                                 cpu->l2_bytes / 9 / row / (taps / x->taps))
                       : dnl_min(cpu->l1_bytes / row / dnl_patch_extent(y, false, y->out) /
                                     p->axis[DNL_Z].taps,
                                 MOST_PLANES);
    return dnl_even_block(p->groups, dnl_max(most, LINE), LINE);
}

DNL_COLD static bool dnl_plan_depthwise(dnl_setup *s, const dnl_conv_problem *p,
                                        const dnl_output *out, dnl_depthwise *d)
{
    enum { MOST_TAPS = 256, LONGEST_EPILOGUE = 24, SHORT_RUN = 4 };
    /* With few taps, the next run overlaps this one, which hides the latency as well. */
    enum { LATENCY_HIDDEN = 8, MANY_TAPS = 25 };
    int lanes = s->backend->lanes;
    int64_t taps = dnl_conv_taps(p);
    if (!dnl_is_depthwise(p) || taps > MOST_TAPS || p->axis[DNL_X].taps > DNL_MAX_ROW_TAPS)
        return false;
    DNL_CLEAR(*d);
    dnl_program epilogue = dnl_output_program(s, out);
    int64_t longest =
        epilogue.count > LONGEST_EPILOGUE
            ? 0
            : dnl_longest_run(s->backend, p, epilogue.count, dnl_most_live(&epilogue) + 1);
    d->writes_dst = longest > 0 && p->channel.stride[DNL_SLOT_DST] == dnl_type_size(p->dst_type) &&
                    !p->dynamic_width;
    longest = d->writes_dst ? longest : dnl_longest_run(s->backend, p, 1, 1);
    if (longest < 1)
        return false;

    dnl_convolver *c = &d->base;
    dnl_conv_patch *patch = &c->patch;
    c->problem = *p;
    c->outputs = 1;
    bool channels_last = p->src_channel == dnl_type_size(p->src_type);
    d->prefetches = channels_last && dnl_waits_for_memory(p, lanes);
    if (d->prefetches)
        longest = dnl_min(longest, SHORT_RUN);
    d->run = dnl_even_block(p->axis[DNL_X].out, longest, 1);
    bool has_room = 2 * d->run + p->axis[DNL_X].taps + 2 <= s->backend->live_values;
    d->chains = d->run < LATENCY_HIDDEN && taps > MANY_TAPS && has_room ? 2 : 1;
    patch->type = DNL_F32;
    /* Rows that are prefetched, or far apart, are best taken in whole pixels, and need no patch. */
    dnl_cpu cpu = *s->backend->cpu;
    if (d->prefetches || (channels_last && p->axis[DNL_Y].dilation > 1))
        cpu.l2_bytes *= 4;
    patch->groups = dnl_depthwise_channels(&cpu, p, channels_last);
    patch->channels = dnl_round_up(patch->groups, lanes);
    dnl_size_patch(&cpu, p,
                   channels_last && p->axis[DNL_Y].out > 1 ? p->axis[DNL_X].out + d->run
                                                           : DNL_WIDEST_DEPTHWISE_BOX + d->run,
                   d->run, patch);
    d->sums_pixel = dnl_odd_lines(4 * patch->channels);
    if (!d->writes_dst)
        dnl_try_joining_rows(s->backend, c, d->sums_pixel, false);
    c->tile.mr = (int)d->run;
    c->tile.nr = lanes;

    double copied = channels_last ? 0.1 : 1; /* most such boxes are read in place */
    double vectors = (double)(patch->rows * patch->width * patch->channels) / lanes;
    c->cycles = dnl_box_count(patch, p) * (vectors * (0.6 * (double)taps + 1) +
                                           copied * dnl_patch_cycles(s->backend, patch, p)) +
                (d->writes_dst ? 0 : dnl_finishing_cycles(s, c, d->sums_pixel, 4));
    return true;
}

static void dnl_add_segment(dnl_row_source *source, int64_t first, int64_t run, int64_t runs)
{
    if (run > 0 && runs > 0 && source->count++ < DNL_MAX_SEGMENTS) {
        source->segments[source->count - 1].first = first;
        source->segments[source->count - 1].run = run;
        source->segments[source->count - 1].runs = runs;
    }
}

/* Each run that meets the padding is a segment of its own. Returns false if the image must be
 * copied. */
DNL_COLD static bool dnl_plan_in_place(const dnl_cpu *cpu, dnl_depthwise *d, dnl_row_source *image)
{
    const dnl_conv_problem *p = &d->base.problem;
    const dnl_axis *x = &p->axis[DNL_X], *y = &p->axis[DNL_Y], *z = &p->axis[DNL_Z];
    if (dnl_is_fp8(p->src_type) || p->src_channel != dnl_type_size(p->src_type) ||
        p->dynamic_width || x->src_stride <= 0 ||
        p->route.slots + dnl_rows_of_taps(p) > DNL_MAX_SLOTS || x->stride > x->in ||
        x->dilation > x->in || x->pad > x->in)
        return false;
    double row = (double)(dnl_patch_extent(x, false, d->base.patch.width) + dnl_abs(x->pad)) *
                     (double)x->src_stride +
                 (double)(d->base.patch.groups * p->src_channel);
    if (dnl_meets_padding(z, z->in, 0, z->out) || dnl_meets_padding(y, y->in, 0, y->out)) {
        if (row > (double)cpu->l2_bytes)
            return false;
        d->padding_bytes = (int64_t)row;
    }
    image->in_place = true;
    image->output = x->stride * x->src_stride;
    image->tap[DNL_X] = x->dilation * x->src_stride;
    if (d->base.patch.width < x->out) { /* then a box that meets padding is copied */
        dnl_add_segment(image, 0, d->run, d->base.patch.width / d->run);
        dnl_add_segment(image, 0, x->out % d->run, 1);
        return true;
    }
    for (int64_t first = 0, runs; first < x->out; first += runs * d->run) {
        int64_t start = first * x->stride - x->pad,
                room = x->in - start - dnl_patch_extent(x, false, d->run);
        runs =
            start < 0 || room < 0
                ? 1
                : dnl_max(dnl_min(room / (d->run * x->stride) + 1, (x->out - first) / d->run), 1);
        dnl_add_segment(image, first, dnl_min(d->run, x->out - first), runs);
    }
    return image->count <= DNL_MAX_SEGMENTS;
}

/* ---- Building -------------------------------------------------------------------------------- */

/* `pixels` and `channels` have the strides of where `out` goes. */
DNL_COLD static void dnl_build_segments(dnl_setup *s, dnl_depthwise *d, dnl_row_source *source,
                                        dnl_output out, const dnl_dim *pixels, dnl_dim channels)
{
    const dnl_conv_problem *p = &d->base.problem;
    out.along = pixels;
    source->pixel = *pixels;
    source->slots = p->route.slots + (source->in_place ? dnl_rows_of_taps(p) : 0);
    for (int slot = p->route.slots; slot < source->slots; slot++) {
        source->pixel.stride[slot] = source->output;
        channels.stride[slot] = p->src_channel;
    }
    source->pixel.stride[DNL_SLOT_A] = source->in_place ? 0 : source->output;
    dnl_dim runs = source->pixel;
    for (int slot = 0; slot < DNL_MAX_SLOTS; slot++)
        runs.stride[slot] *= d->run;
    channels.stride[DNL_SLOT_A] = 4;
    channels.stride[DNL_SLOT_B] = 4;

    for (dnl_segment *part = source->segments; part < source->segments + source->count; part++) {
        dnl_run_writer writer = {dnl_new_program(s), d, source, part, DNL_NO_VALUE, {0}};
        dnl_write_run(&writer, out);
        runs.size = part->runs;
        dnl_kernel_desc desc;
        dnl_describe_kernel(&desc, DNL_METHOD_MAP, &runs, &channels, &writer.program);
        desc.layout[DNL_SLOT_A].padded = desc.layout[DNL_SLOT_B].padded = desc.output_is_near =
            true;
        if (source->in_place && d->prefetches)
            desc.prefetch_rate = (double)(part->run * d->base.problem.src_channel);
        desc.cols =
            d->sums_pixel && !source->in_place ? d->base.patch.channels : d->base.patch.groups;
        dnl_build_full_and_last(
            s, &desc, d->sums_pixel && !source->in_place ? desc.cols : d->base.problem.groups,
            part->kernels);
    }
}

DNL_COLD static void dnl_build_depthwise_kernels(dnl_setup *s, dnl_depthwise *d, dnl_output out)
{
    dnl_convolver *c = &d->base;
    const dnl_conv_problem *p = &c->problem;
    dnl_conv_patch *patch = &c->patch;

    dnl_dim pixels, channels;
    dnl_finished_row_dims(c, 0, 4, &pixels, &channels);
    if (d->writes_dst) {
        d->sums_pixel = 0;
    } else {
        dnl_build_finisher(s, c, &out, d->sums_pixel, 4);
        c->scratch_bytes =
            ((c->rows_run_on ? patch->rows : 1) * patch->width + d->run) * d->sums_pixel;
        out = dnl_plain_output(s, out.sum_type, out.sum_type);
        pixels = dnl_copy_dim(patch->width, 0, d->sums_pixel);
        channels = dnl_copy_dim(patch->channels, 0, 4);
    }

    c->reads_src = dnl_plan_in_place(s->backend->cpu, d, &d->image);
    if (c->reads_src) {
        dnl_build_segments(s, d, &d->image, out, &pixels, channels);
        if (patch->zero_point)
            c->scratch_bytes += d->padding_bytes;
        else if (d->padding_bytes > 0)
            d->zeros = (const char *)dnl_keep(s, (size_t)d->padding_bytes);
        if (patch->width == p->axis[DNL_X].out) {
            patch->bytes = 0;
            return;
        }
    }
    dnl_lay_out_patch(patch, p, 1);
    /* Room for an overhanging run. */
    patch->bytes += d->run * patch->output[DNL_X];
    memcpy(d->patch.tap, patch->tap, sizeof patch->tap);
    d->patch.output = patch->output[DNL_X];
    dnl_add_segment(&d->patch, 0, d->run, dnl_div_up(patch->width, d->run));
    dnl_add_segment(&d->patch, 0, d->sums_pixel ? 0 : p->axis[DNL_X].out % d->run, 1);
    dnl_build_segments(s, d, &d->patch, out, &pixels, channels);
}

DNL_COLD static void dnl_build_depthwise(dnl_setup *s, dnl_depthwise *d, dnl_output out)
{
    dnl_convolver *c = &d->base;
    const dnl_conv_problem *p = &c->problem;
    dnl_conv_patch *patch = &c->patch;
    c->name = "depthwise";
    c->compute = dnl_compute_depthwise;
    c->prepare = dnl_prepare_depthwise;
    dnl_share_rows(c);
    patch->zero_point = out.src_zero;
    out.src_zero = out.weights_sums = 0;

    d->tap_bytes = 4 * (dnl_round_up(p->groups, patch->groups) + patch->channels - patch->groups);
    const int64_t row = p->axis[DNL_X].taps * d->tap_bytes;
    const int64_t strides[] = {p->axis[DNL_Y].taps * row, row, d->tap_bytes, 0, 0, 4};
    d->copy = dnl_build_weight_copy(s, p, strides);
    c->parts = 1;
    c->prepared_bytes = dnl_conv_taps(p) * d->tap_bytes;
    dnl_build_depthwise_kernels(s, d, out);
    dnl_add_convolver(s, c);
}

#endif
