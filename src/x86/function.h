/* A whole kernel as a function: the loops over its tiles, and what each tile does. */
#ifndef DNL_X86_FUNCTION_H
#define DNL_X86_FUNCTION_H

#include "broadcast.h"
#include "convention.h"
#include "dot.h"
#include "turn.h"

/* ---- Tiles ----------------------------------------------------------------------------------- */

DNL_COLD static void dnl_emit_add_partials(dnl_generator *g, const dnl_registers *tile)
{
    const dnl_layout *layout = &g->desc->layout[DNL_SLOT_PARTIAL];
    DNL_MARK(g->x, "add the sums of earlier blocks of k");
    dnl_rm corner = dnl_emit_address(g, DNL_LOADS, DNL_SLOT_PARTIAL);
    dnl_loop loop = dnl_emit_loop(g, DNL_COUNTER, DNL_ARGUMENT(partials));
    for (int i = 0; i < tile->rows * tile->vectors; i++)
        dnl_x86_vvm(g->x, dnl_sum_addition(g), tile->reg[i], tile->reg[i],
                    dnl_within(g, corner, layout, i / tile->vectors, i % tile->vectors));
    dnl_x86_ri(g->x, DNL_X_ADD_I, DNL_LOADS, g->desc->partial_step);
    dnl_emit_loop_end(g, loop);
}

DNL_COLD static void dnl_emit_tile(dnl_lowering *epilogue, int rows, int cols)
{
    dnl_generator *g = epilogue->g;
    const dnl_kernel_desc *desc = g->desc;
    dnl_registers tile = {rows, cols, (int)dnl_div_up(cols, g->lanes), {0}};
    DNL_MARK(g->x, "TILE of %d x %d%s", rows, cols, g->packing ? ", which also packs B" : "");
    dnl_give_all(g);

    if (desc->prefetch_rate > 0 && !desc->output_is_near)
        dnl_emit_prefetch_output(g, &tile);
    if (desc->method == DNL_METHOD_MAP && desc->prefetch_rate > 0)
        dnl_emit_prefetch(g, desc->prefetch_rate * rows * tile.vectors * g->lanes - 1);
    if (desc->method == DNL_METHOD_BROADCAST)
        dnl_emit_broadcast_tile(g, &tile);
    else if (desc->method == DNL_METHOD_DOT)
        dnl_emit_dot_tile(g, &tile);
    else if (desc->method == DNL_METHOD_TRANSPOSE)
        dnl_emit_transposed_tile(g, &tile, dnl_emit_address(g, DNL_LOADS, DNL_SLOT_A));
    else
        for (int i = 0; epilogue->has_input && i < rows * tile.vectors; i++)
            tile.reg[i] = (uint8_t)dnl_take_zero(g);
    if (desc->resumes)
        dnl_emit_add_partials(g, &tile);
    if (dnl_turns(desc))
        dnl_emit_turned_epilogue(epilogue, &tile);
    else
        dnl_emit_epilogue(epilogue, &tile);
    DNL_MARK(g->x, "on to the next tile");
}

/* ---- Loops over tiles ------------------------------------------------------------------------ */

typedef void dnl_loop_body(dnl_lowering *epilogue, int rows, int cols);

/* From left to right, `width` columns at a time. */
DNL_COLD static void dnl_emit_across(dnl_lowering *epilogue, int rows, int width,
                                     dnl_loop_body *body)
{
    dnl_x86 *x = epilogue->g->x;
    int64_t cols = epilogue->g->desc->cols, whole = cols / width * width;
    dnl_x86_ri(x, DNL_X_MOV_I, DNL_COL, 0);
    if (whole) {
        dnl_label top = dnl_x86_here(x);
        body(epilogue, rows, width);
        if (cols > width)
            dnl_x86_ri(x, DNL_X_ADD_I, DNL_COL, width);
        if (whole > width) {
            dnl_x86_ri(x, DNL_X_CMP_I, DNL_COL, whole);
            dnl_x86_jump(x, DNL_IF_LESS, top);
        }
    }
    if (cols > whole)
        body(epilogue, rows, (int)(cols - whole));
}

/* Downward, `height` rows at a time, for as long as they fit in the call's rows. */
DNL_COLD static void dnl_emit_down(dnl_lowering *epilogue, int height, int cols,
                                   dnl_loop_body *body)
{
    dnl_x86 *x = epilogue->g->x;
    if (height > epilogue->g->desc->rows)
        return;
    dnl_label top = dnl_x86_here(x);
    dnl_label done = dnl_emit_skip_unless_rows_fit(x, height, DNL_ARGUMENT(rows));
    body(epilogue, height, cols);
    dnl_x86_ri(x, DNL_X_ADD_I, DNL_ROW, height);
    dnl_x86_jump(x, DNL_ALWAYS, top);
    dnl_x86_land(x, done);
}

static void dnl_emit_tile_row(dnl_lowering *epilogue, int rows, int nr)
{
    dnl_emit_across(epilogue, rows, nr, dnl_emit_tile);
}

/* `count` rows of tiles of one height, which end at row `end`. The first may be done already. */
DNL_COLD static void dnl_emit_known_rows(dnl_lowering *epilogue, int height, int64_t count,
                                         int64_t end, bool after_packing)
{
    dnl_x86 *x = epilogue->g->x;
    if (count == 0)
        return;
    dnl_label skip = 0;
    if (after_packing && count == 1) {
        dnl_x86_ri(x, DNL_X_CMP_I, DNL_ROW, 0);
        skip = dnl_x86_jump_ahead(x, DNL_IF_NOT_ZERO);
    }
    dnl_label top = dnl_x86_here(x);
    dnl_emit_tile_row(epilogue, height, epilogue->g->desc->nr);
    dnl_x86_ri(x, DNL_X_ADD_I, DNL_ROW, height);
    if (count > 1) {
        dnl_x86_ri(x, DNL_X_CMP_I, DNL_ROW, end);
        dnl_x86_jump(x, DNL_IF_LESS, top);
    }
    if (skip)
        dnl_x86_land(x, skip);
}

/* The first row of tiles, if the call asks it to pack B. */
DNL_COLD static void dnl_emit_packing_row(dnl_lowering *epilogue, int height)
{
    dnl_generator *g = epilogue->g;
    if (!g->desc->b_source_row)
        return;
    dnl_x86_mi(g->x, DNL_X_CMP_I, DNL_ARGUMENT(b_source), 0);
    dnl_label packed = dnl_x86_jump_ahead(g->x, DNL_IF_ZERO);
    g->packing = true;
    dnl_emit_tile_row(epilogue, height, g->desc->nr);
    g->packing = false;
    dnl_x86_ri(g->x, DNL_X_ADD_I, DNL_ROW, height);
    dnl_x86_land(g->x, packed);
}

DNL_COLD static void dnl_emit_product_rows(dnl_lowering *epilogue)
{
    const dnl_kernel_desc *desc = epilogue->g->desc;
    if (desc->row_counts == DNL_ROWS_EXACT) {
        /* Two heights that differ by one leave no thin tail: 37 rows are 2 x 6 + 5 x 5. */
        int64_t tiles = dnl_div_up(desc->rows, desc->mr);
        int height = (int)dnl_div_up(desc->rows, tiles);
        int64_t lower = tiles * height - desc->rows;
        dnl_emit_packing_row(epilogue, height);
        dnl_emit_known_rows(epilogue, height, tiles - lower, (tiles - lower) * height,
                            desc->b_source_row);
        dnl_emit_known_rows(epilogue, height - 1, lower, desc->rows, false);
        return;
    }
    dnl_emit_packing_row(epilogue, desc->mr);
    for (int height = desc->mr; height > 0; height--)
        if (height == desc->mr || height == desc->rows % desc->mr ||
            desc->row_counts == DNL_ROWS_ANY)
            dnl_emit_down(epilogue, height, desc->nr, dnl_emit_tile_row);
}

/* Tiles of the given heights, tallest first, and then single rows. */
DNL_COLD static void dnl_emit_heights(dnl_lowering *epilogue, int tall, int low, int cols,
                                      dnl_loop_body *body)
{
    const dnl_kernel_desc *desc = epilogue->g->desc;
    int heights[] = {tall, low, 1};
    int64_t left = desc->rows; /* the most that there may be */
    for (int i = 0; i < DNL_COUNT(heights); i++) {
        if (heights[i] > left)
            continue;
        dnl_emit_down(epilogue, heights[i], cols, body);
        left = desc->row_counts == DNL_ROWS_EXACT ? left % heights[i] : heights[i] - 1;
    }
}

/* A map's tile has enough vectors to overlap their latencies, and to share a long program's
 * constants. A short program on long rows waits only for memory, which streams faster through a
 * wide loop whose loads and stores alternate. */
DNL_COLD static void dnl_emit_map(dnl_lowering *epilogue)
{
    enum { SHORT_PROGRAM = 4, LONG_PROGRAM = 30 }; /* instructions */
    enum { LONG_ROW = 1024, WIDE_LOOP = 16 };
    const dnl_generator *g = epilogue->g;
    bool is_short = epilogue->instructions <= SHORT_PROGRAM;
    int vectors = is_short ? DNL_MAX_SPOTS / 2 : DNL_MAX_SPOTS;
    if (is_short && !epilogue->has_input && g->desc->cols >= LONG_ROW) {
        vectors = WIDE_LOOP;
        epilogue->at_once = 2;
    }
    int registers = dnl_is_avx512(g) ? 32 : 16;
    int room = (registers - DNL_STEP_REGISTERS - 1) / epilogue->live;
    if (epilogue->instructions > LONG_PROGRAM) /* so that it is written out only once */
        vectors = (int)dnl_min(vectors, dnl_max(room, 1));
    int height = (int)dnl_max(vectors / dnl_div_up(g->desc->cols, g->lanes), 1);
    dnl_emit_heights(epilogue, height, height, vectors * g->lanes, dnl_emit_tile_row);
}

/* Whether running the program twice on an element does no harm. It might read what it wrote,
 * through dst or an operand that is dst too. */
static bool dnl_may_repeat(const dnl_kernel_desc *desc)
{
    const dnl_layout *dst = &desc->layout[DNL_SLOT_DST];
    for (int i = 0; i < desc->program->count; i++) {
        const dnl_step *step = &desc->program->steps[i];
        if (step->op == DNL_LANE_LOAD && desc->layout[step->slot].row == dst->row)
            return false;
    }
    return true;
}

/* A transposition goes down the columns, which is the way that its source runs. Single rows are
 * slow to gather, so where it can it ends with four that overlap those before. */
DNL_COLD static void dnl_emit_transposed_column(dnl_lowering *epilogue, int rows, int cols)
{
    enum { LOW = 4 };
    dnl_x86 *x = epilogue->g->x;
    const dnl_kernel_desc *desc = epilogue->g->desc;
    bool exact = desc->row_counts == DNL_ROWS_EXACT;
    dnl_x86_ri(x, DNL_X_MOV_I, DNL_ROW, 0);
    if (dnl_reads_woven(epilogue->g)) {
        dnl_emit_tail_mask(epilogue->g, DNL_MASK_K, desc->rows * cols);
        dnl_emit_tile(epilogue, (int)desc->rows, cols);
        return;
    }
    if (desc->rows < LOW || (exact && desc->rows % LOW == 0) || !dnl_may_repeat(desc)) {
        dnl_emit_heights(epilogue, rows, LOW, cols, dnl_emit_tile);
        return;
    }
    dnl_emit_down(epilogue, rows, cols, dnl_emit_tile);
    dnl_label again = dnl_x86_here(x);
    dnl_emit_down(epilogue, LOW, cols, dnl_emit_tile);
    dnl_x86_ri(x, DNL_X_CMP_I, DNL_ROW, 0);
    dnl_label too_few = dnl_x86_jump_ahead(x, DNL_IF_ZERO);
    dnl_x86_rm(x, DNL_X_CMP, DNL_ROW, DNL_ARGUMENT(rows));
    dnl_label done = dnl_x86_jump_ahead(x, DNL_IF_ZERO);
    dnl_x86_rm(x, DNL_X_MOV, DNL_ROW, DNL_ARGUMENT(rows));
    dnl_x86_ri(x, DNL_X_SUB_I, DNL_ROW, LOW);
    dnl_x86_jump(x, DNL_ALWAYS, again);
    dnl_x86_land(x, too_few);
    if (!exact)
        dnl_emit_down(epilogue, 1, cols, dnl_emit_tile);
    dnl_x86_land(x, done);
}

/* Returns where the function starts. */
DNL_COLD static dnl_label dnl_emit_kernel(dnl_x86 *x, const dnl_kernel_desc *desc,
                                          dnl_convention convention)
{
    dnl_generator g = {x, desc, x->width / 4, 0, false};
    dnl_lowering epilogue;
    dnl_prepare_lowering(&epilogue, &g, desc->program);

    dnl_label start = dnl_emit_entry(&g, convention, dnl_turns(desc) ? DNL_TURNING_BYTES : 0);
    dnl_emit_tail_mask(&g, DNL_MASK_COLS, desc->cols);
    if (desc->method == DNL_METHOD_DOT)
        dnl_emit_dot_mask(&g);
    if (desc->prefetch_rate > 0)
        dnl_emit_prefetch_start(&g);
    dnl_x86_ri(x, DNL_X_MOV_I, DNL_ROW, 0);
    if (desc->method == DNL_METHOD_MAP)
        dnl_emit_map(&epilogue);
    else if (desc->method == DNL_METHOD_TRANSPOSE)
        dnl_emit_across(&epilogue, g.lanes, g.lanes, dnl_emit_transposed_column);
    else
        dnl_emit_product_rows(&epilogue);
    dnl_emit_exit(&g, convention);
    return start;
}

#endif
