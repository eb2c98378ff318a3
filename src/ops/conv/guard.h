/* The guard that keeps Winograd's method honest.
 *
 * A tile mixes all its inputs, so one huge value, or an infinity, would spoil outputs whose own
 * window is clean. So each pixel gets a size, the sum over channels of |input| * (that channel's
 * largest |weight|). A tile is safe if its total size is far from overflow, and no more than a
 * small multiple of that of its smallest window. Its rounding error is then within that multiple of
 * the plain sum's. */
#ifndef DNL_OPS_CONV_GUARD_H
#define DNL_OPS_CONV_GUARD_H

#include "mover.h"
#include "transforms.h"

static const float dnl_greatest_imbalance = 64;
static const uint32_t dnl_greatest_size_bits = (127U + 100) << 23; /* 2^100 */

/* One lattice of a box's patch, as the guard sees it. */
typedef struct dnl_guard {
    dnl_filter y, x;
    int64_t depth, width; /* channels, and pixels in a row */
    int64_t pixel, row;   /* bytes */
    int64_t pitch;        /* bytes in a row of sizes */
    dnl_kernel magnitudes, sizes, windows;
} dnl_guard;

/* Writes the sizes of one row of pixels. `temporary` has room for the row. */
static inline void dnl_measure_row(const dnl_guard *g, const char *pixels,
                                   const char *largest_weights, char *temporary, char *sizes)
{
    dnl_call call;
    call.rows = g->width;
    call.slot[DNL_SLOT_A] = (char *)pixels;
    call.slot[DNL_SLOT_DST] = temporary;
    dnl_call_kernel(&g->magnitudes, &call);
    call.rows = 1;
    call.slot[DNL_SLOT_A] = (char *)largest_weights;
    call.slot[DNL_SLOT_B] = temporary;
    call.slot[DNL_SLOT_DST] = sizes;
    dnl_call_kernel(&g->sizes, &call);
}

/* Judges a row of tiles from the sizes of its pixels. Only `rows` by `width` outputs are wanted. */
static void dnl_judge_tiles(const dnl_guard *g, const char *sizes, int64_t rows, int64_t width,
                            char *temporary, bool *safe)
{
    dnl_call call;
    call.rows = 1;
    call.slot[DNL_SLOT_A] = (char *)sizes;
    call.slot[DNL_SLOT_DST] = temporary;
    dnl_call_kernel(&g->windows, &call);

    const float *columns = (const float *)(void *)temporary, *least = columns + rows * g->pitch / 4;
    for (int64_t first = 0; first < width; first += g->x.outputs) {
        float total = 0, smallest = least[first];
        for (int i = 0; i < g->x.outputs + g->x.all_taps - 1; i++)
            total += columns[first + i];
        for (int64_t i = first + 1; i < dnl_min(first + g->x.outputs, width); i++)
            smallest = least[i] < smallest ? least[i] : smallest;
        *safe++ = dnl_float_bits(total) < dnl_greatest_size_bits &&
                  total <= dnl_greatest_imbalance * smallest;
    }
}

/* For each column it stores the tile row's total, and then the least window of the first output
 * row, of the first two, and so on. */
DNL_COLD static void dnl_write_windows(dnl_program *p, const dnl_guard *g)
{
    dnl_series results = {DNL_SLOT_DST, 0, g->pitch};
    dnl_value across[DNL_MAX_POINTS], total = DNL_NO_VALUE, least = DNL_NO_VALUE;
    for (int row = 0; row < g->y.points; row++) {
        dnl_series pixels = {DNL_SLOT_A, row * g->pitch, 4};
        across[row] = dnl_load_item(p, pixels, 0);
        total = dnl_add_scaled(p, total, across[row], 1);
        for (int i = 1; i < g->x.all_taps; i++)
            across[row] = dnl_lane_add(p, across[row], dnl_load_item(p, pixels, i));
    }
    dnl_store_item(p, results, 0, total);
    for (int row = 0; row < g->y.outputs; row++) {
        dnl_value window = across[row];
        for (int i = 1; i < g->y.taps; i++)
            window = dnl_lane_add(p, window, across[row + i]);
        least = row == 0 ? window : dnl_lane_binary(p, DNL_LANE_MIN, window, least);
        dnl_store_item(p, results, 1 + row, least);
    }
}

/* Fills in the rest of `g`, and returns the temporary bytes that it needs. */
DNL_COLD static int64_t dnl_build_guard(dnl_setup *s, dnl_guard *g)
{
    int lanes = s->backend->lanes;
    int64_t depth = dnl_round_up(g->depth, lanes), width = dnl_round_up(g->width, lanes);
    g->pitch = 4 * (width + dnl_round_up(g->x.all_taps, lanes));

    dnl_program program = dnl_new_program(s);
    dnl_value x = dnl_lane_load(&program, dnl_place_of(DNL_SLOT_A, DNL_F32));
    dnl_lane_store(&program, dnl_place_of(DNL_SLOT_DST, DNL_F32), dnl_lane_abs(&program, x));
    dnl_build_map(s, dnl_copy_dim(g->width, g->pixel, 4 * depth), dnl_copy_dim(depth, 4, 4),
                  &program, &g->magnitudes);

    dnl_product product = dnl_product_of(DNL_METHOD_DOT, DNL_F32, DNL_F32, 1, g->width, g->depth);
    dnl_tile tile;
    DNL_CLEAR(tile);
    s->backend->tile(s->backend, &product, &tile);
    dnl_dim row = dnl_copy_dim(1, 0, 0), pixels = dnl_copy_dim(g->width, 4, 4);
    dnl_layout magnitudes = {4, 4 * depth, false};
    dnl_kernel_desc desc;
    program = dnl_raw_store_program(s, DNL_SLOT_DST);
    dnl_describe_kernel(&desc, DNL_METHOD_DOT, &row, &pixels, &program);
    dnl_use_tile(&desc, &tile);
    desc.row_counts = DNL_ROWS_EXACT;
    desc.k = g->depth;
    desc.layout[DNL_SLOT_B] = magnitudes;
    desc.b_panel = tile.nr * magnitudes.col;
    s->backend->build(s->backend, &desc, &g->sizes);

    program = dnl_new_program(s);
    dnl_write_windows(&program, g);
    dnl_build_map(s, row, dnl_copy_dim(width, 4, 4), &program, &g->windows);
    return dnl_max(g->width * 4 * depth, (1 + g->y.outputs) * g->pitch);
}

#endif
