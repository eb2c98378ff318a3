/* The gradient of the weights by Winograd's method, which is the forward one run backward:
 *
 *     patch    --down--> --across--> inputs [point][tile][channel]
 *     diff_dst --down--> --across--> diffs  [point][tile][output]
 *     products [point][channel][output] += inputs * diffs, summed over the tiles
 *
 * Only after a split's last box do the products become taps.
 *
 * A huge value would reach taps that never meet it. So a box takes this way only if, in both
 * tensors, no value is larger than an average channel's total. The rounding error that it spreads
 * is then of the order of the plain sum's own. Any other box is added directly. */
#ifndef DNL_OPS_CONV_GRADIENT_WINOGRAD_H
#define DNL_OPS_CONV_GRADIENT_WINOGRAD_H

#include "gradient_build.h"
#include "tiles.h"

/* One of the two tensors. */
typedef struct dnl_gradient_factor {
    dnl_spreading layout;
    int64_t offset; /* of its transform, in a worker's scratch */
    dnl_passes passes;
    dnl_kernel measure;
} dnl_gradient_factor;

typedef struct dnl_winograd_gradient {
    dnl_gradient base;
    dnl_filter y, x;
    int64_t points, tile_rows, tile_cols;
    dnl_gradient_factor inputs, diffs;
    int64_t products, product_plane, between, state; /* in a worker's scratch */
    dnl_kernel multiply[2], to_taps[2];              /* [the last channels] */
} dnl_winograd_gradient;

enum { DNL_MOST_BLOCKS_A_TASK = 32 };

/* What a worker remembers from box to box. */
typedef struct dnl_gradient_state {
    bool has_inputs, has_products[DNL_MOST_BLOCKS_A_TASK];
} dnl_gradient_state;

/* ---- Running --------------------------------------------------------------------------------- */

/* Whether `rows` rows, with that many channels, pass the guard. */
static bool dnl_is_balanced(const dnl_gradient_factor *f, const char *pixels, int64_t rows,
                            int64_t channels, char *temporary)
{
    const uint32_t greatest_total = (127U + 40) << 23; /* 2^40, so that no product overflows */

    const float *totals = (const float *)memset(temporary, 0, (size_t)(2 * f->layout.tile));
    const float *peaks = totals + f->layout.tile / 4;
    dnl_call call;
    call.rows = 1;
    call.slot[DNL_SLOT_DST] = temporary;
    for (int64_t row = 0; row < rows; row++) {
        call.slot[DNL_SLOT_A] = (char *)pixels + row * f->layout.row;
        dnl_call_kernel(&f->measure, &call);
    }
    float total = 0, peak = 0;
    for (int64_t i = 0; i < channels; i++) {
        total += totals[i];
        peak = peaks[i] > peak ? peaks[i] : peak;
    }
    return dnl_float_bits(total) < greatest_total && peak * (float)channels <= total;
}

/* Transforms a box, unless it fails the guard. */
static bool dnl_transform_factor(const dnl_winograd_gradient *w, const dnl_gradient_factor *f,
                                 const dnl_gradient_block *block, const char *pixels,
                                 int64_t channels)
{
    const dnl_spreading *layout = &f->layout;
    int64_t tile_rows = dnl_div_up(block->box.rows, w->y.outputs);
    int64_t height = layout->height + (w->tile_rows - 1) * w->y.outputs; /* of a plane */
    char *between = block->scratch + w->between, *to = block->scratch + f->offset;
    if (!dnl_is_balanced(f, pixels, block->box.planes * height, channels, between))
        return false;
    for (int64_t plane = 0; plane < block->box.planes; plane++)
        for (int64_t row = 0; row < tile_rows; row++, to += w->tile_cols * layout->tile)
            dnl_run_passes(&f->passes, pixels + (plane * height + row * w->y.outputs) * layout->row,
                           between, to, channels);
    return true;
}

static void dnl_multiply_tiles(const dnl_winograd_gradient *w, const dnl_gradient_block *block,
                               char *products, bool first)
{
    dnl_call call;
    call.rows = w->inputs.layout.channels;
    call.count = block->box.planes * dnl_div_up(block->box.rows, w->y.outputs);
    call.a_step = w->tile_cols * w->inputs.layout.tile;
    call.b_step = w->tile_cols * w->diffs.layout.tile;
    call.partials = !first;
    for (int64_t point = 0; point < w->points; point++) {
        call.slot[DNL_SLOT_A] = block->scratch + w->inputs.offset + point * w->inputs.layout.plane;
        call.slot[DNL_SLOT_B] = block->scratch + w->diffs.offset + point * w->diffs.layout.plane;
        call.slot[DNL_SLOT_PARTIAL] = products + point * w->product_plane;
        dnl_call_kernel(&w->multiply[block->outputs < w->base.base.outputs], &call);
    }
}

static void dnl_add_winograd_box(const dnl_gradient *g, const dnl_gradient_block *block)
{
    const dnl_winograd_gradient *w = (const dnl_winograd_gradient *)g;
    dnl_gradient_state *state = (dnl_gradient_state *)(void *)(block->scratch + w->state);
    int64_t index = block->output / g->base.outputs % g->blocks_a_task;
    char *products = block->scratch + w->products + index * w->points * w->product_plane;
    int64_t row = dnl_min(g->step_bytes, g->term_bytes);
    for (int64_t at = 0; block->first && at <= g->bias_offset; at += row)
        memset(block->sums + at, 0, (size_t)(4 * block->outputs));
    if (block->first)
        state->has_products[index] = false;
    if (block->new_patch)
        state->has_inputs =
            dnl_transform_factor(w, &w->inputs, block, block->patch, w->inputs.layout.channels);
    bool safe = state->has_inputs &&
                dnl_transform_factor(w, &w->diffs, block, block->scratch, block->outputs);
    if (safe) {
        dnl_multiply_tiles(w, block, products, !state->has_products[index]);
        state->has_products[index] = true;
    }
    dnl_add_terms(g, block, safe ? g->terms.count : 0, false);

    if (block->last && state->has_products[index]) {
        dnl_call call;
        call.rows = w->inputs.layout.channels;
        call.slot[DNL_SLOT_A] = products;
        call.slot[DNL_SLOT_DST] = block->sums;
        dnl_call_kernel(&w->to_taps[block->outputs < g->base.outputs], &call);
    }
}

/* ---- Planning -------------------------------------------------------------------------------- */

DNL_COLD static bool dnl_plan_gradient_tiles(const dnl_setup *s, dnl_convolver *c,
                                             const int points[2])
{
    enum { WIDEST = 16, TILES = 32, DEEPEST = 1024 };
    const double pass = dnl_cycles_a_pass, staging = 5;
    dnl_winograd_gradient *w = (dnl_winograd_gradient *)c;
    const dnl_conv_problem *p = &c->problem;
    dnl_conv_patch *patch = &c->patch;
    int64_t lanes = s->backend->lanes, l2 = s->backend->cpu->l2_bytes;
    if (!dnl_choose_filters(p, points, &w->y, &w->x, patch) ||
        w->y.dilation * w->x.dilation * w->x.chunks > 1)
        return false;
    int64_t depth = p->inputs * dnl_patch_folds(patch, p);
    int64_t down = dnl_div_up(p->axis[DNL_Y].out, w->y.outputs),
            across = dnl_div_up(p->axis[DNL_X].out, w->x.outputs);

    w->points = (int64_t)points[0] * points[1];
    w->tile_cols = dnl_even_block(across, WIDEST, 1);
    w->tile_rows = dnl_even_block(down, TILES / w->tile_cols, 1);
    patch->planes =
        w->tile_cols == across ? dnl_even_block(dnl_most_planes(p), TILES / (across * down), 1) : 1;
    patch->rows = w->tile_rows * w->y.outputs;
    patch->width = w->tile_cols * w->x.outputs;
    dnl_lay_out_patch(patch, p, 4 * lanes);

    int64_t tiles = patch->planes * w->tile_rows * w->tile_cols;
    /* Splits are dear here, so there are at least two blocks of outputs for workers to share. */
    int64_t most = 3 * l2 / (4 * w->points * depth); /* outputs in a task */
    bool halves = p->outputs > 2 * lanes && p->outputs <= most;
    int64_t half = dnl_block_for_count(p->outputs, 1 + halves, lanes);
    dnl_product product =
        dnl_product_of(DNL_METHOD_BROADCAST, DNL_F32, DNL_F32, depth, half, tiles);
    s->backend->tile(s->backend, &product, &c->tile);
    c->outputs = dnl_min(p->outputs, c->tile.nr);
    w->base.blocks_a_task = dnl_even_block(dnl_div_up(p->outputs, c->outputs),
                                           dnl_min(most / c->outputs, DNL_MOST_BLOCKS_A_TASK), 1);
    double multiplies = c->tile.cycles * (double)dnl_round_up(p->outputs, lanes) /
                        (double)dnl_round_up(half, lanes);
    double in = (double)(dnl_div_up(depth, lanes) *
                         dnl_div_up(p->outputs, w->base.blocks_a_task * c->outputs)),
           out = (double)dnl_div_up(p->outputs, lanes);
    double vector = pass * (double)(w->points + w->y.points * w->x.outputs) +
                    staging * w->y.outputs * w->x.outputs;
    double products =
        (double)(w->points * depth) * out; /* each box reads and writes these vectors */
    double boxes = (double)(p->batch.size * p->groups * p->axis[DNL_Z].out * down *
                            dnl_div_up(across, w->tile_cols)) /
                   (double)(patch->planes * w->tile_rows);
    w->base.cycles_a_split = 8 * products * (double)p->groups;
    c->cycles = boxes * ((double)w->points * multiplies + (double)tiles * (in + out) * vector +
                         2 * products) +
                w->base.cycles_a_split;
    return depth <= DEEPEST;
}

/* Every tap gets a like rounding error, so none may have far fewer pixels to sum than
 * the others. */
DNL_COLD static bool dnl_taps_are_alike(const dnl_axis *axis)
{
    dnl_reach first = dnl_reach_of(axis, true, 0, axis->in, 0, axis->out);
    dnl_reach last = dnl_reach_of(axis, true, axis->taps - 1, axis->in, 0, axis->out);
    return 2 * dnl_min(first.end - first.first, last.end - last.first) >=
           dnl_min(axis->in, axis->out);
}

DNL_COLD static bool dnl_plan_winograd_gradient(const dnl_setup *s, const dnl_conv_problem *p,
                                                dnl_winograd_gradient *w)
{
    dnl_gradient *g = &w->base;
    dnl_convolver *c = &g->base;
    if (!dnl_suits_winograd(p, p->dst_type) || p->outputs < DNL_FEWEST_WINOGRAD_CHANNELS ||
        !dnl_taps_are_alike(&p->axis[DNL_Y]) || !dnl_taps_are_alike(&p->axis[DNL_X]))
        return false;
    DNL_CLEAR(*w);
    dnl_start_gradient(g, p);
    if (!dnl_choose_points(s, c, dnl_plan_gradient_tiles))
        return false;
    c->name = dnl_winograd_name(&w->y, &w->x);
    c->whole_boxes = true;
    g->add_box = dnl_add_winograd_box;
    g->terms = dnl_order_terms(&c->patch, p, p->inputs);
    if (dnl_patch_folds(&c->patch, p) == 1)
        dnl_separate_taps(g);
    double concluding = g->cycles_a_split;
    dnl_lay_out_gradient(s, g, p->outputs, p->groups);
    g->cycles_a_split += concluding / 2; /* unlike the adding of the splits, the workers share it */
    return true;
}

/* ---- Building -------------------------------------------------------------------------------- */

/* Adds a row to each channel's total magnitude, and keeps its largest. */
DNL_COLD static void dnl_build_measure(dnl_setup *s, dnl_gradient_factor *f)
{
    const dnl_spreading *layout = &f->layout;
    dnl_series pixels = {DNL_SLOT_A, 0, layout->pixel}, results = {DNL_SLOT_DST, 0, layout->tile};
    dnl_program program = dnl_new_program(s), *p = &program;
    dnl_value total = dnl_load_item(p, results, 0), peak = dnl_load_item(p, results, 1);
    for (int i = 0; i < layout->width; i++) {
        dnl_value size = dnl_lane_abs(p, dnl_load_item(p, pixels, i));
        total = dnl_lane_add(p, total, size);
        peak = dnl_lane_binary(p, DNL_LANE_IMAX, peak, size);
    }
    dnl_store_item(p, results, 0, total);
    dnl_store_item(p, results, 1, peak);
    dnl_build_map(s, dnl_copy_dim(1, 0, 0), dnl_copy_dim(layout->channels, 4, 4), p, &f->measure);
}

/* `f` has the source's side of its layout. Returns the bytes that it needs between passes. */
DNL_COLD static int64_t dnl_build_gradient_factor(dnl_setup *s, dnl_winograd_gradient *w,
                                                  dnl_gradient_factor *f)
{
    dnl_convolver *c = &w->base.base;
    dnl_spreading *layout = &f->layout;
    layout->tile = dnl_odd_lines(4 * layout->channels);
    layout->plane = dnl_odd_lines(c->patch.planes * w->tile_rows * w->tile_cols * layout->tile);
    f->offset = dnl_reserve(c, w->points * layout->plane);
    dnl_build_measure(s, f);
    return dnl_max(dnl_build_spreading(s, &w->y, &w->x, layout, &f->passes), 2 * layout->tile);
}

DNL_COLD static void dnl_build_winograd_gradient(dnl_setup *s, dnl_winograd_gradient *w)
{
    dnl_gradient *g = &w->base;
    dnl_convolver *c = &g->base;
    const dnl_conv_patch *patch = &c->patch;
    int64_t depth = c->problem.inputs * dnl_patch_folds(patch, &c->problem);
    dnl_spreading inputs = dnl_spreading_of_patch(patch, &w->y, &w->x, depth);
    dnl_spreading diffs = {dnl_transform_gradients,
                           c->outputs,
                           w->y.outputs,
                           patch->width,
                           g->diff_pixel,
                           g->diff_row,
                           0,
                           0};
    w->inputs.layout = inputs;
    w->diffs.layout = diffs;
    int64_t between = dnl_build_gradient_factor(s, w, &w->inputs);
    w->between = dnl_reserve(c, dnl_max(between, dnl_build_gradient_factor(s, w, &w->diffs)));
    w->product_plane = dnl_odd_lines(depth * g->diff_pixel);
    w->products = dnl_reserve(c, g->blocks_a_task * w->points * w->product_plane);
    w->state = dnl_reserve(c, sizeof(dnl_gradient_state));

    dnl_program program = dnl_raw_store_program(s, DNL_SLOT_PARTIAL);
    dnl_layout a = {4, w->inputs.layout.tile, false}, b = {w->diffs.layout.tile, 4, true},
               products = {g->diff_pixel, 4, true};
    dnl_kernel_desc desc;
    dnl_describe_pixel_sum(&c->tile, depth, c->outputs, &program, &desc);
    desc.batch = DNL_BATCH_STRIDED;
    desc.k = w->tile_cols;
    desc.layout[DNL_SLOT_A] = a;
    desc.layout[DNL_SLOT_B] = b;
    desc.layout[DNL_SLOT_PARTIAL] = products;
    dnl_build_full_and_last(s, &desc, c->problem.outputs, w->multiply);

    program = dnl_new_program(s);
    dnl_series planes = {DNL_SLOT_A, 0, w->product_plane},
               taps = {DNL_SLOT_DST, 0, dnl_tap_bytes(g, DNL_X)};
    dnl_add_to_taps(&program, &w->y, &w->x, planes, taps, dnl_tap_bytes(g, DNL_Y));
    dnl_dim rows = dnl_copy_dim(depth, g->diff_pixel, g->step_bytes),
            cols = dnl_copy_dim(c->outputs, 4, 4);
    dnl_describe_kernel(&desc, DNL_METHOD_MAP, &rows, &cols, &program);
    desc.row_counts = DNL_ROWS_EXACT;
    dnl_build_full_and_last(s, &desc, c->problem.outputs, w->to_taps);
    dnl_build_direct_gradient(s, g, false);
}

#endif
