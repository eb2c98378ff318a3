/* Chooses Winograd's tile and box by estimated cycles, and builds its kernels. */
#ifndef DNL_OPS_CONV_WINOGRAD_PLAN_H
#define DNL_OPS_CONV_WINOGRAD_PLAN_H

#include "winograd.h"

/* ---- Planning -------------------------------------------------------------------------------- */

static inline int64_t dnl_tiles_in_box(const dnl_winograd *w)
{
    return w->base.patch.planes * w->tile_rows * w->lattices * w->tile_cols;
}

/* Sets the box to so many tiles, and prices it. More rows than a plane has mean several planes. */
DNL_COLD static void dnl_price_winograd(const dnl_setup *s, dnl_winograd *w, int64_t tile_rows,
                                        int64_t tile_cols)
{
    const double pass = dnl_cycles_a_pass, guard = 4.2, call = 100, row_of_tiles = 60;
    dnl_convolver *c = &w->base;
    const dnl_conv_problem *p = &c->problem;
    dnl_conv_patch *patch = &c->patch;
    const double l2 = (double)s->backend->cpu->l2_bytes;
    int64_t down = dnl_div_up(p->axis[DNL_Y].out, dnl_tile_span(&w->y));
    w->tile_rows = dnl_min(tile_rows, down);
    w->tile_cols = tile_cols;
    patch->planes = tile_rows / w->tile_rows;
    patch->rows = w->tile_rows * dnl_tile_span(&w->y);
    patch->width = tile_cols * dnl_tile_span(&w->x);
    dnl_lay_out_patch(patch, p, 4 * (int64_t)w->lanes);

    int64_t tiles = dnl_tiles_in_box(w), depth = w->x.chunks * w->depth;
    dnl_product product =
        dnl_product_of(DNL_METHOD_BROADCAST, DNL_F32, DNL_F32, tiles, p->outputs, depth);
    s->backend->tile(s->backend, &product, &c->tile);
    c->outputs = dnl_even_block(
        p->outputs, (int64_t)(l2 / 8) / (4 * dnl_max(w->points * tiles, depth)), c->tile.nr);
    w->sums_pixel = dnl_odd_lines(4 * dnl_round_up(c->outputs, c->tile.nr));

    double in = (double)dnl_div_up(w->depth, w->lanes),
           out = (double)dnl_div_up(p->outputs, w->lanes);
    double points = (double)w->points, pixels = w->y.outputs * w->x.outputs;
    double halo = (1 + (w->y.taps - 1.0) / (double)(w->tile_rows * w->y.outputs)) *
                  (1 + (w->x.all_taps - 1.0) / (double)(tile_cols * w->x.outputs));
    double down_pass = w->y.points > 1 ? w->y.points * w->x.outputs : 2;
    double transforms =
        (double)tiles * (in * (pass * (points * w->x.chunks + down_pass) + guard * halo * pixels) +
                         out * pass * (points + down_pass) + 3 * pixels +
                         row_of_tiles * (w->y.outputs + 2) / (double)tile_cols);
    double multiplies =
        points * (c->tile.cycles + call * (double)dnl_div_up(p->outputs, c->outputs));

    /* What does not fit in L2 comes from further off for every box: the weights first. */
    double weights = 4 * points * (double)(depth * p->outputs),
           blocks = 4 * points * (double)(tiles * (depth + c->outputs)) + (double)patch->bytes;
    double crowding = (weights + blocks - 0.7 * l2) / (0.6 * l2);
    double far_bytes =
        weights * dnl_smaller(dnl_larger(crowding, 0), 1) + 2 * dnl_larger(blocks - 0.6 * l2, 0);
    double waiting = dnl_stream_cycles(s->backend->cpu, far_bytes),
           overlap = (0.5 + dnl_smaller(2 * (double)(depth * c->outputs) / l2, 0.5)) *
                     dnl_smaller(multiplies, waiting);
    double box = dnl_larger(multiplies, waiting) + overlap +
                 transforms * (0.8 + blocks / l2 * 7 / s->backend->cpu->speeds.one_stream) +
                 (double)patch->planes * dnl_patch_cycles(s->backend, patch, p);

    double boxes = (double)(p->batch.size * p->groups * p->axis[DNL_Z].out *
                            dnl_div_up(p->axis[DNL_X].out, patch->width)) *
                   (double)down / (double)tile_rows;
    double preparing = dnl_is_constant(s, p->route.b)
                           ? 0
                           : (double)p->groups * dnl_larger(weights / w->lanes * 1.5, 2 * waiting);
    c->cycles = boxes * box + dnl_finishing_cycles(s, c, w->sums_pixel, 4) + preparing;
}

/* Leaves the best box for the filters in `w`. */
DNL_COLD static void dnl_choose_winograd_box(const dnl_setup *s, dnl_winograd *w)
{
    enum { MOST_TILES = 64, WIDEST = 32 };
    const dnl_conv_problem *p = &w->base.problem;
    int64_t down = dnl_div_up(p->axis[DNL_Y].out, dnl_tile_span(&w->y)),
            across = dnl_div_up(p->axis[DNL_X].out, dnl_tile_span(&w->x));
    int64_t best_rows = 1, best_cols = 1;
    double best = -1;
    for (int64_t widest = down == 1 ? MOST_TILES : WIDEST; widest >= 8; widest /= 2) {
        int64_t cols =
            dnl_even_block(across, (down == 1 ? 1 : w->y.dilation) * widest / w->lattices, 1);
        int64_t planes = cols == across ? dnl_most_planes(p) : 1;
        for (int64_t most = 1;
             most <= planes * down && (most == 1 || most * w->lattices * cols <= MOST_TILES);
             most += most < 4 ? 1 : most / 4) {
            int64_t rows = most <= down ? dnl_even_block(down, most, 1)
                                        : down * dnl_even_block(planes, most / down, 1);
            dnl_price_winograd(s, w, rows, cols);
            if (best < 0 || w->base.cycles < best) {
                best = w->base.cycles;
                best_rows = rows;
                best_cols = cols;
            }
        }
    }
    dnl_price_winograd(s, w, best_rows, best_cols);
}

DNL_COLD static bool dnl_plan_winograd_with(const dnl_setup *s, dnl_convolver *c,
                                            const int points[2])
{
    dnl_winograd *w = (dnl_winograd *)c;
    const dnl_conv_problem *p = &w->base.problem;
    if (!dnl_choose_filters(p, points, &w->y, &w->x, &w->base.patch))
        return false;
    w->points = (int64_t)points[0] * points[1];
    w->lattices = w->y.dilation * w->x.dilation;
    w->depth = p->inputs * dnl_patch_folds(&w->base.patch, p);
    dnl_choose_winograd_box(s, w);
    return true;
}

DNL_COLD static bool dnl_plan_winograd(const dnl_setup *s, const dnl_conv_problem *p,
                                       dnl_winograd *w)
{
    if (!dnl_suits_winograd(p, p->weights_type))
        return false;
    DNL_CLEAR(*w);
    w->base.problem = *p;
    w->lanes = s->backend->lanes;
    return dnl_choose_points(s, &w->base, dnl_plan_winograd_with);
}

/* ---- Building -------------------------------------------------------------------------------- */

/* Returns the bytes that lie between its two passes. */
DNL_COLD static int64_t dnl_build_outward(dnl_setup *s, dnl_winograd *w)
{
    bool flat = w->y.points == 1;
    int64_t width = w->tile_cols * w->x.outputs, sums_pixel = w->sums_pixel * w->x.dilation;
    w->outward.channels =
        dnl_channels_a_pass(s, w->product_tile / 4, flat ? 1 : w->y.points * width);
    int64_t pixel = flat ? sums_pixel : 4 * w->outward.channels, row = dnl_odd_lines(width * pixel);

    dnl_program program = dnl_new_program(s);
    for (int i = 0; i < w->y.points; i++) {
        dnl_series planes = {DNL_SLOT_A, w->product_plane * i * w->x.points, w->product_plane},
                   pixels = {DNL_SLOT_DST, i * row, pixel};
        dnl_transform_outputs(&program, &w->x, planes, pixels);
    }
    dnl_add_pass(s, &w->outward, dnl_copy_dim(w->tile_cols, w->product_tile, w->x.outputs * pixel),
                 &program);
    if (flat)
        return 0;

    program = dnl_new_program(s);
    dnl_series between = {DNL_SLOT_A, 0, row},
               sums = {DNL_SLOT_DST, 0, w->sums_row * w->y.dilation};
    dnl_transform_outputs(&program, &w->y, between, sums);
    dnl_add_pass(s, &w->outward, dnl_copy_dim(width, pixel, sums_pixel), &program);
    return w->y.points * row;
}

DNL_COLD static void dnl_build_winograd_weights(dnl_setup *s, dnl_winograd *w)
{
    dnl_convolver *c = &w->base;
    const dnl_conv_problem *p = &c->problem;
    int64_t line = 4 * (int64_t)c->tile.nr;
    w->terms = dnl_order_terms(&c->patch, p, p->inputs);
    dnl_build_weight_panels(s, &w->panels, p, &w->terms, &c->tile);
    w->pairs = dnl_list_terms(s, &w->terms, false, w->panels.term_bytes);
    c->parts = p->groups * w->panels.panels;
    /* Odd, so that the planes fall in different sets. */
    w->panel_plane = (w->x.chunks * w->depth | 1) * line;
    w->transformed = dnl_round_up(c->parts * w->panels.panel_bytes, DNL_CACHE_LINE);
    w->largest = w->transformed + c->parts * w->points * w->panel_plane;
    c->prepared_bytes = w->largest + 4 * w->depth * (p->groups + w->lanes);

    dnl_series taps = {DNL_SLOT_A, 0, w->panels.tap[DNL_X]},
               planes = {DNL_SLOT_DST, 0, w->panel_plane};
    int repeated = w->x.chunks * w->x.taps - w->x.all_taps;
    for (int early = 0; early <= (repeated > 0); early++) {
        dnl_program program = dnl_new_program(s);
        dnl_transform_weights(&program, &w->y, &w->x, early * repeated, taps, w->panels.tap[DNL_Y],
                              planes);
        dnl_build_map(s, dnl_copy_dim(w->depth, line, line), dnl_copy_dim(c->tile.nr, 4, 4),
                      &program, &w->transform_weights[early]);
    }

    dnl_program program = dnl_new_program(s);
    dnl_value largest = dnl_lane_load(&program, dnl_place_of(DNL_SLOT_DST, DNL_S32));
    for (int i = 0; i < w->y.taps * w->x.all_taps * c->tile.nr / w->lanes; i++) {
        int vectors = c->tile.nr / w->lanes;
        dnl_series vectors_of_tap = {DNL_SLOT_A, i / vectors * w->depth * line,
                                     4 * (int64_t)w->lanes};
        largest = dnl_lane_binary(
            &program, DNL_LANE_IMAX, largest,
            dnl_lane_abs(&program, dnl_load_item(&program, vectors_of_tap, i % vectors)));
    }
    dnl_lane_store(&program, dnl_place_of(DNL_SLOT_DST, DNL_S32), largest);
    dnl_build_map(s, dnl_copy_dim(w->depth, line, 4 * (int64_t)w->lanes),
                  dnl_copy_dim(w->lanes, 4, 4), &program, &w->find_largest);
}

DNL_COLD static void dnl_build_winograd_products(dnl_setup *s, dnl_winograd *w)
{
    const dnl_convolver *c = &w->base;
    const dnl_conv_problem *p = &c->problem;
    dnl_program program = dnl_raw_store_program(s, DNL_SLOT_DST);
    dnl_dim pixels = dnl_copy_dim(w->x.outputs, 0, w->sums_pixel * w->x.dilation),
            channels = dnl_copy_dim(c->outputs, 0, 4);
    dnl_kernel_desc desc;
    dnl_describe_kernel(&desc, DNL_METHOD_BROADCAST, &pixels, &channels, &program);
    dnl_describe_patch_product(&desc, &c->patch, &w->terms, &w->panels, &c->tile);
    desc.row_counts = DNL_ROWS_EXACT;
    desc.layout[DNL_SLOT_A].row *= w->x.dilation;
    desc.layout[DNL_SLOT_DST].padded = true;
    dnl_build_full_and_last(s, &desc, p->outputs, w->direct);

    int64_t tiles = dnl_tiles_in_box(w);
    desc.layout[DNL_SLOT_A].row = w->input_tile;
    desc.layout[DNL_SLOT_DST].row = w->product_tile;
    desc.b_panel = w->points * w->panel_plane;
    desc.k = w->depth;
    desc.batch = w->x.chunks > 1 ? DNL_BATCH_STRIDED : DNL_BATCH_SINGLE;
    w->far_weights =
        w->panels.panels * desc.b_panel + c->scratch_bytes > s->backend->cpu->l2_bytes * 9 / 10;
    desc.prefetch_rate = (w->far_weights ? 4.0 / (double)tiles : 0) +
                         dnl_plan_ahead(s->backend->cpu, &w->base) /
                             (double)(w->points * tiles * w->x.chunks * w->depth * c->outputs);
    w->streams = desc.prefetch_streams = !w->far_weights || c->far_images ? 1 : tiles <= 32 ? 4 : 2;
    desc.prefetch_gap = w->panel_plane / w->streams;
    desc.output_is_near = true;
    desc.rows = tiles;
    dnl_build_full_and_last(s, &desc, p->outputs, w->multiply[0]);
    desc.rows = dnl_div_up(dnl_rows_in_last_box(&c->patch, p), dnl_tile_span(&w->y)) * w->lattices *
                w->tile_cols % tiles;
    dnl_build_full_and_last(s, &desc, p->outputs, w->multiply[1]);
}

DNL_COLD static void dnl_build_winograd(dnl_setup *s, dnl_winograd *w, dnl_output out)
{
    dnl_convolver *c = &w->base;
    const dnl_conv_problem *p = &c->problem;
    const dnl_conv_patch *patch = &c->patch;
    c->name = dnl_winograd_name(&w->y, &w->x);
    c->compute = dnl_compute_winograd;
    c->prepare = dnl_prepare_winograd;
    c->conclude = dnl_find_largest_weights;
    c->whole_boxes = true;
    if (dnl_box_count(patch, p) < (double)(patch->planes * c->workers))
        c->outputs = dnl_min(c->outputs, dnl_block_for_count(p->outputs, c->workers, c->tile.nr));

    int64_t tiles = dnl_tiles_in_box(w);
    w->input_tile = 4 * dnl_round_up(w->depth, w->lanes) * w->x.chunks;
    w->input_tile = w->input_tile % 1024 ? w->input_tile : dnl_odd_lines(w->input_tile);
    w->input_plane = dnl_odd_lines(tiles * w->input_tile);
    w->product_tile = 4 * dnl_round_up(c->outputs, w->lanes);
    w->product_plane = dnl_odd_lines(tiles * w->product_tile);
    w->sums_row = dnl_odd_lines(patch->width * w->sums_pixel);
    dnl_spreading inputs = dnl_spreading_of_patch(patch, &w->y, &w->x, w->depth);
    inputs.tile = w->input_tile;
    inputs.plane = w->input_plane;
    dnl_guard *guard = &w->guard;
    guard->y = w->y;
    guard->x = w->x;
    guard->depth = w->depth;
    guard->width = inputs.width;
    guard->pixel = inputs.pixel;
    guard->row = inputs.row;

    int64_t between = dnl_build_guard(s, guard);
    between = dnl_max(between, dnl_build_spreading(s, &w->y, &w->x, &inputs, &w->inward));
    w->between = dnl_reserve(c, dnl_max(between, dnl_build_outward(s, w)));
    w->inputs = dnl_reserve(c, w->points * w->input_plane);
    w->products = dnl_reserve(c, w->points * w->product_plane);
    w->sums = dnl_reserve(c, dnl_tile_span(&w->y) * w->sums_row);
    w->sizes = dnl_reserve(c, (patch->rows + w->y.taps - 1) * guard->pitch);
    w->verdicts = dnl_reserve(c, tiles);
    dnl_build_winograd_weights(s, w);
    dnl_build_winograd_products(s, w);
    dnl_build_finisher(s, c, &out, w->sums_pixel, 4);
    dnl_add_convolver(s, c);
}

#endif
