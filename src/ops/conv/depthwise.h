/* Depthwise convolution. Each channel is its own sum, so with channels in the lanes it is
 * elementwise math, and the kernel is a lane program: it makes a run of neighbouring pixels at
 * once, loading each input and each weight once for them all.
 *
 * It does so little with each input that a copy into a patch would double its time. So a
 * channels-last image is read in place, except for the rows at its top and bottom. */
#ifndef DNL_OPS_CONV_DEPTHWISE_H
#define DNL_OPS_CONV_DEPTHWISE_H

#include "forward_plan.h"
#include "weights.h"

enum { DNL_MAX_RUN = 16, DNL_MAX_ROW_TAPS = 16, DNL_MAX_SEGMENTS = 5 };

/* Runs along a row that one kernel makes. */
typedef struct dnl_segment {
    int64_t first, run, runs;
    dnl_kernel kernels[2]; /* [the last channels] */
} dnl_segment;

/* Where a row's inputs are: in the patch, or in src. */
typedef struct dnl_row_source {
    int64_t tap[DNL_AXES], output; /* bytes */
    bool in_place;
    int count;
    dnl_segment segments[DNL_MAX_SEGMENTS];
} dnl_row_source;

typedef struct dnl_depthwise {
    dnl_convolver base;
    const dnl_mapper *copy;
    int64_t run;
    bool writes_dst;    /* its own kernels run the epilogue */
    int64_t tap_bytes;  /* the weights are [tap][channel] */
    int64_t sums_pixel; /* 0 if the kernels write dst themselves */
    dnl_row_source patch, image;
} dnl_depthwise;

static inline bool dnl_is_depthwise(const dnl_conv_problem *p)
{
    return p->groups > 1 && p->inputs == 1 && p->outputs == 1;
}

/* ---- Running --------------------------------------------------------------------------------- */

/* Makes one row of a box, from the inputs of its first pixel. */
static void dnl_run_segments(const dnl_depthwise *d, const dnl_row_source *source,
                             const dnl_conv_block *block, int64_t row, const char *inputs)
{
    const dnl_convolver *c = &d->base;
    const dnl_box *box = &block->box;
    dnl_call call;
    call.slot[DNL_SLOT_A] = (char *)inputs;
    call.slot[DNL_SLOT_B] = (char *)block->weights + 4 * box->group;
    call.slot[DNL_SLOT_PARTIAL] = NULL;
    call.slot[DNL_SLOT_DST] = block->scratch;
    if (d->sums_pixel) {
        call.rows = dnl_div_up(box->width, d->run);
        dnl_call_kernel(source->segments[0].kernels, &call);
        dnl_finish_rows(c, block, row, 1, block->scratch, 0);
        return;
    }

    dnl_aim_at_output(c, block, row, 0, &call);
    for (int64_t i = 0, left = box->width; left > 0; i++) {
        const dnl_segment *part = &source->segments[i];
        call.rows = part->runs * part->run <= left ? part->runs : left / part->run;
        if (call.rows > 0)
            dnl_call_kernel(&part->kernels[box->groups < c->patch.groups], &call);
        int64_t done = call.rows * part->run;
        left -= done;
        dnl_move_along(call.slot, c->problem.route.slots, &c->problem.pixel[DNL_X],
                       left ? done : 0);
        call.slot[DNL_SLOT_A] += left ? done * source->output : 0;
    }
}

static void dnl_compute_depthwise(const dnl_convolver *c, dnl_conv_block *block)
{
    const dnl_depthwise *d = (const dnl_depthwise *)c;
    const dnl_axis *y = &c->problem.axis[DNL_Y];
    for (int64_t row = 0; row < block->box.rows; row++) {
        if (row >= block->first_staged && row < block->end_staged)
            dnl_run_segments(d, &d->patch, block, row,
                             block->patch + (row - block->first_staged) * c->patch.output[DNL_Y]);
        else
            dnl_run_segments(d, &d->image, block, row,
                             block->image +
                                 ((block->box.y + row) * y->stride - y->pad) * y->src_stride);
    }
}

static void dnl_prepare_depthwise(const dnl_convolver *c, const char *weights, char *prepared,
                                  int64_t part)
{
    (void)part;
    memset(prepared, 0, (size_t)c->prepared_bytes);
    dnl_copy_weights(((const dnl_depthwise *)c)->copy, weights, prepared);
}

/* ---- The program ----------------------------------------------------------------------------- */

typedef struct dnl_run_writer {
    dnl_program program;
    const dnl_depthwise *d;
    const dnl_row_source *source;
    const dnl_segment *segment;
    dnl_value zero_point; /* of an image that is read in place */
    dnl_value sums[DNL_MAX_RUN];
} dnl_run_writer;

/* The input of one pixel and tap, in the row at `offset`. In place, it may be padding. */
static dnl_value dnl_load_input(dnl_run_writer *w, int64_t offset, int64_t pixel, int64_t tap)
{
    const dnl_axis *x = &w->d->base.problem.axis[DNL_X];
    int64_t column = (w->segment->first + pixel) * x->stride + tap * x->dilation - x->pad;
    if (w->source->in_place && (column < 0 || column >= x->in))
        return dnl_lane_float(&w->program, 0);
    dnl_place place = {DNL_SLOT_A, w->source->in_place ? w->d->base.problem.src_type : DNL_F32,
                       offset + pixel * w->source->output + tap * w->source->tap[DNL_X]};
    place.offset -= w->source->in_place ? x->pad * x->src_stride : 0;
    dnl_value input = dnl_lane_load(&w->program, place);
    if (w->zero_point != DNL_NO_VALUE)
        input = dnl_lane_binary(&w->program, DNL_LANE_ISUB, input, w->zero_point);
    return dnl_lane_widen(&w->program, place.type, input);
}

/* Adds one row of taps to the sums, input by input. */
DNL_COLD static void dnl_write_tap_row(dnl_run_writer *w, int64_t first_tap, int64_t offset)
{
    int64_t taps = w->d->base.problem.axis[DNL_X].taps, uses = w->segment->run * taps;
    int64_t output = w->source->output, step = w->source->tap[DNL_X];
    dnl_value weights[DNL_MAX_ROW_TAPS];
    bool done[DNL_MAX_RUN * DNL_MAX_ROW_TAPS] = {false};
    for (int64_t tap = 0; tap < taps; tap++) {
        dnl_place place = {DNL_SLOT_B, DNL_F32, (first_tap + tap) * w->d->tap_bytes};
        weights[tap] = dnl_lane_load(&w->program, place);
    }
    for (int64_t i = 0; i < uses; i++) {
        if (done[i])
            continue;
        dnl_value input = dnl_load_input(w, offset, i / taps, i % taps);
        for (int64_t j = i; j < uses; j++) {
            if ((j / taps - i / taps) * output + (j % taps - i % taps) * step != 0)
                continue;
            dnl_value *sum = &w->sums[j / taps], weight = weights[j % taps];
            *sum = *sum == DNL_NO_VALUE ? dnl_lane_mul(&w->program, weight, input)
                                        : dnl_lane_fma(&w->program, weight, input, *sum);
            done[j] = true;
        }
    }
}

DNL_COLD static void dnl_write_run(dnl_run_writer *w, dnl_output out)
{
    const dnl_axis *axis = w->d->base.problem.axis;
    for (int i = 0; i < DNL_MAX_RUN; i++)
        w->sums[i] = DNL_NO_VALUE;
    if (w->source->in_place && w->d->base.patch.zero_point)
        w->zero_point = dnl_load_operand(&w->program, &out, w->d->base.patch.zero_point);
    int64_t height = axis[DNL_Y].taps;
    for (int64_t row = 0; row < axis[DNL_Z].taps * height; row++)
        dnl_write_tap_row(w, row * axis[DNL_X].taps,
                          row / height * w->source->tap[DNL_Z] +
                              row % height * w->source->tap[DNL_Y]);
    /* Sums of 8-bit products are exact in f32, for as many taps as are allowed. */
    for (out.step = 0; out.step < w->segment->run; out.step++) {
        dnl_value sum = w->sums[out.step];
        dnl_write_output(&w->program, &out,
                         out.sum_type == DNL_S32 ? dnl_lane_unary(&w->program, DNL_LANE_TO_INT, sum)
                                                 : sum);
    }
}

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

/* Short runs then read a channels-last image more nearly in order. */
static bool dnl_waits_for_memory(const dnl_conv_problem *p, int lanes)
{
    const double far_bytes = 12 << 20;
    double pixels = (double)(p->batch.size * p->axis[DNL_Y].in * p->axis[DNL_X].in);
    return pixels * (double)(p->groups * p->src_channel) > far_bytes && p->groups > 2 * lanes &&
           dnl_conv_taps(p) <= 9 && p->axis[DNL_X].stride == 1 && p->axis[DNL_Y].out > 1;
}

/* The channels in a box. A channels-last image is read fastest in whole pixels, so long as their
 * weights stay in L1, and in whole rows, so long as the patch can hold those. Any other goes a
 * cache line of channels at a time, or more if their planes fit in L1. */
DNL_COLD static int64_t dnl_depthwise_channels(const dnl_cpu *cpu, const dnl_conv_problem *p,
                                               bool channels_last)
{
    enum { LINE = DNL_CACHE_LINE / 4, MOST_PLANES = 128 };
    const dnl_axis *x = &p->axis[DNL_X], *y = &p->axis[DNL_Y];
    int64_t taps = dnl_conv_taps(p), row = 4 * dnl_patch_extent(x, false, x->out);
    int64_t most =
        channels_last
            ? dnl_min(cpu->l1_bytes / 6 / (4 * taps), cpu->l2_bytes / 9 / row / (taps / x->taps))
            : dnl_min(cpu->l1_bytes / row / dnl_patch_extent(y, false, y->out) /
                          p->axis[DNL_Z].taps,
                      MOST_PLANES);
    return dnl_even_block(p->groups, dnl_max(most, LINE), LINE);
}

DNL_COLD static bool dnl_plan_depthwise(dnl_setup *s, const dnl_conv_problem *p,
                                        const dnl_output *out, dnl_depthwise *d)
{
    enum { WIDEST = 256, MOST_TAPS = 250, LONGEST_EPILOGUE = 24, SHORT_RUN = 4 };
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
    if (channels_last && dnl_waits_for_memory(p, lanes))
        longest = dnl_min(longest, SHORT_RUN);
    d->run = dnl_even_block(p->axis[DNL_X].out, longest, 1);
    patch->type = DNL_F32;
    patch->groups = dnl_depthwise_channels(s->backend->cpu, p, channels_last);
    patch->channels = dnl_round_up(patch->groups, lanes);
    dnl_size_patch(s->backend->cpu, p,
                   channels_last && p->axis[DNL_Y].out > 1 ? p->axis[DNL_X].out + d->run
                                                           : (int64_t)WIDEST,
                   d->run, patch);
    d->sums_pixel = dnl_odd_lines(4 * patch->channels);
    c->tile.mr = (int)d->run;
    c->tile.nr = lanes;

    double copied =
        channels_last && d->writes_dst ? 0.3 : 1; /* roughly, if the rest is read in place */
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
DNL_COLD static bool dnl_plan_in_place(const dnl_depthwise *d, dnl_row_source *image)
{
    const dnl_conv_problem *p = &d->base.problem;
    const dnl_axis *x = &p->axis[DNL_X], *z = &p->axis[DNL_Z];
    if (dnl_is_fp8(p->src_type) || p->src_channel != dnl_type_size(p->src_type) || d->sums_pixel ||
        d->base.patch.width < x->out || x->src_stride <= 0 || z->in * z->taps * z->out > 1 ||
        z->pad != 0 || x->stride > x->in || x->dilation > x->in || x->pad > x->in ||
        p->axis[DNL_Y].dilation > p->axis[DNL_Y].in)
        return false;
    image->in_place = true;
    image->output = x->stride * x->src_stride;
    for (int i = 0; i < DNL_AXES; i++)
        image->tap[i] = p->axis[i].dilation * p->axis[i].src_stride;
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
    dnl_dim runs = *pixels;
    out.along = pixels;
    runs.stride[DNL_SLOT_A] = source->output;
    for (int slot = 0; slot < DNL_MAX_SLOTS; slot++)
        runs.stride[slot] *= d->run;
    channels.stride[DNL_SLOT_A] = source->in_place ? d->base.problem.src_channel : 4;
    channels.stride[DNL_SLOT_B] = 4;

    for (dnl_segment *part = source->segments; part < source->segments + source->count; part++) {
        dnl_run_writer writer = {dnl_new_program(s), d, source, part, DNL_NO_VALUE, {0}};
        dnl_write_run(&writer, out);
        runs.size = part->runs;
        dnl_kernel_desc desc;
        dnl_describe_kernel(&desc, DNL_METHOD_MAP, &runs, &channels, &writer.program);
        desc.layout[DNL_SLOT_A].padded = !source->in_place;
        desc.layout[DNL_SLOT_B].padded = true;
        dnl_build_full_and_last(s, &desc, d->sums_pixel ? channels.size : d->base.problem.groups,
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
        c->scratch_bytes = dnl_round_up(patch->width, d->run) * d->sums_pixel;
        out = dnl_plain_output(s, out.sum_type, out.sum_type);
        pixels = dnl_copy_dim(patch->width, 0, d->sums_pixel);
        channels = dnl_copy_dim(patch->channels, 0, 4);
    }

    c->reads_inner_rows = dnl_plan_in_place(d, &d->image);
    if (c->reads_inner_rows) {
        /* No box may have both edges. */
        patch->rows = dnl_min(patch->rows, dnl_div_up(p->axis[DNL_Y].out, 2));
        dnl_build_segments(s, d, &d->image, out, &pixels, channels);
    }
    dnl_lay_out_patch(patch, p, 1);
    /* Into the sums, a row's last run may overhang. */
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
