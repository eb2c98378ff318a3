/* Plans the direct gradient of the weights, and what the other methods share with it. */
#ifndef DNL_OPS_CONV_GRADIENT_PLAN_H
#define DNL_OPS_CONV_GRADIENT_PLAN_H

#include "direct_plan.h"
#include "gradient.h"

enum { DNL_GRADIENT_WIDTH = 128, DNL_GRADIENT_PIXELS = 256 }; /* of a box */

DNL_COLD static void dnl_start_gradient(dnl_gradient *g, const dnl_conv_problem *p)
{
    g->base.problem = g->source = *p;
    g->inputs = p->inputs;
}

/* What both tensors hold of one group, for each pixel of diff_dst. */
DNL_COLD static double dnl_bytes_a_pixel(const dnl_conv_problem *p)
{
    const dnl_axis *y = &p->axis[DNL_Y], *x = &p->axis[DNL_X];
    return (double)(p->inputs * dnl_type_size(p->src_type)) * (double)y->in / (double)y->out *
               (double)x->in / (double)x->out +
           (double)(p->outputs * dnl_type_size(p->dst_type));
}

/* Whether every window along an axis lies inside src. */
DNL_COLD static bool dnl_meets_no_padding(const dnl_axis *axis)
{
    return axis->pad == 0 && !dnl_meets_padding(axis, axis->in, 0, axis->out);
}

/* Small images share a box. The patch is laid out for one. */
DNL_COLD static void dnl_stack_planes(const dnl_cpu *cpu, const dnl_conv_problem *p,
                                      dnl_conv_patch *patch)
{
    int64_t rows = p->axis[DNL_Y].out, width = p->axis[DNL_X].out;
    if (patch->paired || patch->rows < rows || patch->width < width || p->dynamic_width)
        return;
    patch->planes = dnl_even_block(
        dnl_most_planes(p),
        dnl_min(DNL_GRADIENT_PIXELS / (rows * width), cpu->l2_bytes / 4 / patch->bytes), 1);
    dnl_lay_out_patch(patch, p, 1);
}

/* Gives the patch the strides of src itself. */
DNL_COLD static void dnl_read_src_in_place(dnl_gradient *g)
{
    const dnl_conv_problem *p = &g->base.problem;
    dnl_conv_patch *patch = &g->base.patch;
    g->src_in_place = true;
    for (int i = 0; i < DNL_AXES; i++) {
        const dnl_axis *axis = &p->axis[i];
        patch->folded[i] = false;
        patch->element[i] = axis->src_stride;
        patch->tap[i] = (axis->taps > 1 ? axis->dilation : 1) * axis->src_stride;
        patch->output[i] = (axis->out > 1 ? axis->stride : 1) * axis->src_stride;
    }
    patch->channel = p->src_channel;
    patch->plane =
        dnl_plane_dim(p) == &p->batch ? p->batch.stride[DNL_SLOT_A] : patch->output[DNL_Z];
    patch->bytes = 0;
}

/* Makes each tap a term of its own. */
static inline void dnl_separate_taps(dnl_gradient *g)
{
    g->terms.k = g->inputs;
    g->terms.count = dnl_conv_taps(&g->base.problem);
}

static inline bool dnl_weights_go_by_input(const dnl_conv_problem *p)
{
    return dnl_abs(p->weights_input) > dnl_abs(p->axis[DNL_X].tap_stride);
}

/* The sums are then [input][tap][output], and dense weights are their plain transpose. */
DNL_COLD static bool dnl_sums_go_by_input(const dnl_gradient *g)
{
    return !g->swapped && g->terms.k == g->inputs && dnl_weights_go_by_input(&g->base.problem);
}

/* The bytes in the sums from one tap to the next, along an axis. */
DNL_COLD static int64_t dnl_tap_bytes(const dnl_gradient *g, int axis)
{
    int64_t steps = g->terms.packed[axis];
    return steps < g->terms.k ? steps * g->step_bytes : steps / g->terms.k * g->term_bytes;
}

/* Lays out a box of diff_dst, and the sums, with `channels` outputs for each of `groups` groups. */
DNL_COLD static void dnl_lay_out_gradient(const dnl_setup *s, dnl_gradient *g, int64_t channels,
                                          int64_t groups)
{
    dnl_convolver *c = &g->base;
    const dnl_conv_problem *p = &c->problem;
    const dnl_conv_patch *patch = &c->patch;
    int64_t lanes = s->backend->lanes, steps = g->terms.k * dnl_input_blocks(g);
    int64_t row = 4 * dnl_round_up(g->swapped ? steps : channels, lanes);
    row = row % 1024 ? row : dnl_odd_lines(row);
    bool by_input = dnl_sums_go_by_input(g);
    g->step_bytes = g->swapped ? 4 : by_input ? g->terms.count * row : row;
    g->term_bytes = g->swapped || by_input ? row : steps * row;
    g->bias_offset = g->terms.count * (g->swapped ? 1 : steps) * row;
    g->output_bytes = g->swapped ? g->bias_offset + 4 * lanes : 4;
    g->group_bytes = g->swapped ? channels * g->output_bytes : g->bias_offset + row;
    g->split_bytes = groups * g->group_bytes;
    g->cycles_a_split = (double)g->split_bytes / 16;

    if (g->diff_in_place) {
        g->diff_channel = p->channel.stride[DNL_SLOT_DST];
        g->diff_pixel = p->pixel[DNL_X].stride[DNL_SLOT_DST];
        g->diff_row = p->pixel[DNL_Y].stride[DNL_SLOT_DST];
        g->diff_plane = dnl_plane_dim(p)->stride[DNL_SLOT_DST];
        return;
    }
    g->diff_channel = 4;
    g->diff_pixel = 4 * dnl_round_up(dnl_min(patch->groups, p->groups) * c->outputs, lanes);
    g->diff_row = patch->width * g->diff_pixel;
    g->diff_plane = patch->paired ? 0 : patch->rows * g->diff_row;
    c->scratch_bytes =
        (patch->planes - 1) * g->diff_plane + patch->rows * g->diff_row + DNL_CACHE_LINE;
}

/* The ways for the direct method to come by src. */
typedef enum dnl_src_way {
    DNL_SRC_IN_PATCH,
    DNL_SRC_IN_PLACE,
    /* A term for each tap. Many inputs go by blocks, so that a patch holds enough pixels. */
    DNL_SRC_BY_TAPS,
    /* With few inputs, a tile gets more of them if the taps lie side by side: the patch has only
     * one group, and perhaps folds. */
    DNL_SRC_BY_GROUPS,
    DNL_SRC_FOLDING_X,
    DNL_SRC_FOLDING_ALL,
    DNL_SRC_WAYS
} dnl_src_way;

/* Chooses the box and the terms. Returns false if the way does not suit. */
DNL_COLD static bool dnl_size_gradient_box(const dnl_backend *backend, dnl_src_way way,
                                           dnl_gradient *g)
{
    enum { BLOCK = 128, FEW_INPUTS = 16 };
    const dnl_conv_problem *p = &g->base.problem;
    const dnl_axis *y = &p->axis[DNL_Y];
    dnl_conv_patch *patch = &g->base.patch;
    patch->groups = way >= DNL_SRC_BY_GROUPS ? 1 : dnl_groups_in_box(p, backend->lanes);
    patch->channels = patch->groups * p->inputs;
    if (p->inputs < FEW_INPUTS ? way == DNL_SRC_BY_TAPS : way >= DNL_SRC_BY_GROUPS)
        return false;

    if (way == DNL_SRC_BY_TAPS && p->groups == 1 && p->inputs > BLOCK) {
        patch->groups = patch->channels = g->inputs =
            dnl_even_block(p->inputs, BLOCK, backend->lanes);
        g->source.groups = p->inputs;
        g->source.inputs = 1;
    }
    dnl_size_patch(backend->cpu, p, DNL_GRADIENT_WIDTH, 1, patch);
    patch->folded[DNL_X] |= way >= DNL_SRC_FOLDING_X;
    patch->folded[DNL_Y] |= way == DNL_SRC_FOLDING_ALL;
    /* A box of diff_dst is read for every tap, so it is kept small, but for a tall halo. */
    int64_t rows =
        DNL_GRADIENT_PIXELS * (patch->folded[DNL_Y] ? 1 : dnl_min(y->dilation, 4)) / patch->width;
    patch->rows =
        dnl_even_block(y->out, way == DNL_SRC_IN_PLACE ? rows : dnl_min(patch->rows, rows), 1);
    dnl_lay_out_patch(patch, p, 1);
    if (way >= DNL_SRC_FOLDING_X && patch->bytes > backend->cpu->l2_bytes / 4)
        return false;
    dnl_stack_planes(backend->cpu, p, patch);
    if (way == DNL_SRC_IN_PLACE) {
        for (int i = 0; i < DNL_AXES; i++)
            if (!dnl_meets_no_padding(&p->axis[i]))
                return false;
        if (p->src_type != DNL_F32 || p->dynamic_width || p->inputs == 0 ||
            (g->swapped && p->src_channel != 4))
            return false;
        dnl_read_src_in_place(g);
    }
    g->terms = dnl_order_terms(patch, p, g->inputs);
    if (way == DNL_SRC_BY_TAPS)
        dnl_separate_taps(g);
    return true;
}

/* The tile for a box's product of so many steps of a term, and outputs. */
DNL_COLD static dnl_tile dnl_gradient_tile(const dnl_backend *backend, const dnl_gradient *g,
                                           int64_t steps, int64_t outputs)
{
    const dnl_conv_patch *patch = &g->base.patch;
    dnl_product product =
        dnl_product_of(DNL_METHOD_BROADCAST, patch->type, patch->type, g->swapped ? outputs : steps,
                       g->swapped ? steps : outputs, patch->planes * patch->rows * patch->width);
    product.most_rows = (int)dnl_rows_in_l1(
        g->swapped ? g->base.problem.channel.stride[DNL_SLOT_DST] : patch->channel);
    dnl_tile tile;
    DNL_CLEAR(tile);
    backend->tile(backend, &product, &tile);
    return tile;
}

/* The two dimensions of a row of diff_dst, as it is staged. */
DNL_COLD static void dnl_diff_row_dims(const dnl_gradient *g, dnl_dim *pixels, dnl_dim *channels)
{
    const dnl_convolver *c = &g->base;
    const dnl_conv_problem *p = &c->problem;
    *pixels = dnl_copy_dim(c->patch.width, p->pixel[DNL_X].stride[DNL_SLOT_DST], g->diff_pixel);
    int64_t groups = dnl_min(c->patch.groups, p->groups);
    /* Of several groups it has all the outputs, or one each. */
    *channels = dnl_copy_dim(
        groups * c->outputs,
        p->channel.stride[DNL_SLOT_DST] * (groups > 1 ? p->outputs / c->outputs : 1), 4);
}

/* What staging one plane of a block of diff_dst costs. */
DNL_COLD static double dnl_diff_cycles(const dnl_backend *backend, const dnl_gradient *g)
{
    dnl_dim pixels, channels;
    dnl_diff_row_dims(g, &pixels, &channels);
    return g->diff_in_place ? 0
                            : (double)g->base.patch.rows *
                                  dnl_row_cycles(backend, &pixels, &channels,
                                                 dnl_type_size(g->base.problem.dst_type), 4);
}

DNL_COLD static double dnl_direct_gradient_cycles(const dnl_backend *backend, const dnl_gradient *g)
{
    const double call = 40, line = 2, delivering = 4;
    const double straddling = 0.5; /* for each load of B that crosses cache lines */
    const double crowding = 1.2;   /* for a src whose pixels share a few of L1's sets */
    const dnl_convolver *c = &g->base;
    const dnl_conv_problem *p = &c->problem;
    const dnl_conv_patch *patch = &c->patch;
    int64_t rows = g->swapped ? p->outputs : g->terms.k,
            cols = g->swapped ? g->terms.k : p->outputs;
    int64_t lines = patch->planes * patch->rows, blocks = dnl_div_up(p->outputs, c->outputs);
    double vectors = (double)dnl_div_up(cols, backend->lanes),
           row_tiles = (double)dnl_div_up(rows, c->tile.mr);
    double term = c->tile.cycles + call * (double)blocks + (double)rows * vectors +
                  line * (double)(lines * dnl_div_up(cols, c->tile.nr)) * row_tiles;
    if ((g->swapped ? patch->output[DNL_X] : g->diff_pixel) % (4 * backend->lanes))
        term += straddling * (double)(lines * patch->width) * row_tiles * vectors;
    if (g->src_in_place && dnl_rows_in_l1(patch->output[DNL_X]) < lines * patch->width / 2)
        term *= crowding;

    int64_t groups = dnl_min(patch->groups, p->groups);
    double plane =
        (double)groups *
        ((double)g->terms.count * term + dnl_gradient_tile(backend, g, 1, p->outputs).cycles) /
        (double)patch->planes;
    plane += (double)blocks * dnl_diff_cycles(backend, g);
    if (!g->src_in_place)
        plane += (double)dnl_div_up(blocks, g->blocks_a_task) *
                 dnl_patch_cycles(backend, patch, &g->source);
    double sums = (double)(4 * g->terms.k * g->terms.count * c->outputs);
    if (sums > (double)backend->cpu->l2_bytes / 2)
        plane += dnl_stream_cycles(backend->cpu, sums) * (double)blocks / (double)patch->planes;

    /* In any other order, the taps alone are the lanes of the transposition that delivers them. */
    double delivery = dnl_sums_go_by_input(g) || !dnl_weights_go_by_input(p)
                          ? 0
                          : delivering * (double)(p->groups * p->inputs * p->outputs);
    return dnl_box_count(patch, &g->source) * plane + delivery;
}

DNL_COLD static bool dnl_plan_gradient_way(const dnl_setup *s, const dnl_conv_problem *p,
                                           dnl_src_way way, bool swapped, dnl_gradient *g)
{
    enum { SWAPPED_OUTPUTS = 64, COMPACT_PIXEL = 256, OFTEN = 256 };
    const dnl_backend *backend = s->backend;
    dnl_convolver *c = &g->base;
    dnl_conv_patch *patch = &c->patch;
    DNL_CLEAR(*g);
    dnl_start_gradient(g, p);
    c->name = swapped ? "direct on inputs" : "direct";
    g->add_box = dnl_add_box_directly;
    g->swapped = swapped;
    dnl_product product = dnl_product_of(DNL_METHOD_BROADCAST, p->src_type, p->dst_type,
                                         DNL_GRADIENT_WIDTH, p->outputs, 2);
    backend->tile(backend, &product, &c->tile);
    patch->paired = c->tile.format.group == 2 && dnl_plane_dim(p)->size > 1;
    patch->planes = 1 + patch->paired;
    patch->type = patch->paired ? c->tile.format.a : DNL_F32;
    if ((swapped && (p->outputs > SWAPPED_OUTPUTS || p->inputs == 0)) ||
        !dnl_size_gradient_box(backend, way, g))
        return false;

    int64_t steps = g->terms.k * g->terms.count;
    c->tile = dnl_gradient_tile(backend, g, dnl_max(g->terms.k, 1), p->outputs);
    c->outputs = swapped || dnl_min(patch->groups, p->groups) > 1 ? p->outputs
                                                                  : dnl_min(p->outputs, c->tile.nr);
    g->blocks_a_task =
        dnl_even_block(dnl_div_up(p->outputs, c->outputs),
                       backend->cpu->l2_bytes / 2 / (4 * (steps + 1) * c->outputs), 1);
    /* A copy of diff_dst is aligned and compact, which repays it if it is read often enough. */
    int64_t pixel = p->pixel[DNL_X].stride[DNL_SLOT_DST];
    g->diff_in_place =
        p->dst_type == DNL_F32 && !patch->paired &&
        (swapped || (p->channel.stride[DNL_SLOT_DST] == 4 &&
                     steps <= (dnl_abs(pixel) <= COMPACT_PIXEL ? OFTEN : OFTEN / 8)));
    dnl_lay_out_gradient(s, g, p->outputs, p->groups);
    c->cycles = dnl_direct_gradient_cycles(backend, g);
    return true;
}

/* `other` is room to work in. */
DNL_COLD static void dnl_plan_direct_gradient(const dnl_setup *s, const dnl_conv_problem *p,
                                              dnl_gradient *g, dnl_gradient *other)
{
    dnl_plan_gradient_way(s, p, DNL_SRC_IN_PATCH, false, g);
    for (int i = 1; i < 2 * DNL_SRC_WAYS; i++)
        if (dnl_plan_gradient_way(s, p, (dnl_src_way)(i / 2), i % 2, other) &&
            other->base.cycles < g->base.cycles)
            *g = *other;

    dnl_convolver *c = &g->base;
    c->far_images = c->patch.planes == 1 && dnl_input_blocks(g) == 1 && p->inputs > 0 &&
                    dnl_image_bytes(s, p) > 2 * (double)s->backend->cpu->l2_bytes;
}

#endif
